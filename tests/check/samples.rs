//! The conformance suite's samples under the checker, and the snapshots of their reports.

use std::fs;
use std::path::Path;

use libtest_mimic::Trial;

use crate::common::{Host, Run};
use crate::{MISTAKES, REPORT, check, findings, sample, source, trial};

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (case, rule) in cases(&MISTAKES) {
        trials.push(trial(format!("mistakes::{case}"), move |host| {
            let outcome = check(host, &["--allow", "leak"], &*MISTAKES)
                .arg(&case)
                .finish();
            assert!(outcome.stdout.starts_with("ok"), "{outcome}");
            let found = findings(host, REPORT);
            assert_eq!(
                Vec::from_iter(found.iter().map(|finding| &finding["rule"])),
                [&rule],
                "{outcome}"
            );
            assert_snapshot(&case, &outcome.stderr);
        }));
    }
    let founding = sample("founding");
    for (case, _) in cases(&founding) {
        let founding = founding.clone();
        trials.push(trial(format!("founding::{case}"), move |host| {
            let outcome = check(host, &[], founding).arg(&case).succeeds();
            assert!(
                outcome.stderr.contains(": 0 errors, 0 warnings, 1 note\n"),
                "{outcome}"
            );
        }));
    }
    trials
}

pub fn cases(program: &Path) -> Vec<(String, String)> {
    let list = Host::local().run(program).arg("--list").succeeds().stdout;
    let pairs = list
        .lines()
        .map(|line| line.split_once(' ').expect("a case and its rule"));
    pairs
        .map(|(case, rule)| (case.into(), rule.into()))
        .collect()
}

#[track_caller]
fn assert_snapshot(name: &str, report: &str) {
    let (path, actual) = (
        source(&format!("tests/check/snapshots/{name}.txt")),
        normalise(report),
    );
    if std::env::var_os("BLESS").is_some() {
        fs::write(&path, &actual).unwrap();
    }
    let expected = fs::read_to_string(&path).unwrap_or_default();
    assert!(
        actual == expected,
        "--- expected\n{expected}--- actual\n{actual}"
    );
}

/// Hides what differs between runs, which moves line breaks too. Puts the text of each source line in
/// the place of its number.
fn normalise(report: &str) -> String {
    let mut text = String::new();
    let mut previous = "";
    for line in report.lines().filter(|line| !line.starts_with("Checked ")) {
        let is_continued = line.starts_with("    ") && !line.starts_with("     ");
        if is_continued {
            text.pop();
        }
        let line = if is_continued { &line[3..] } else { line };
        for word in line.split_inclusive(' ') {
            let bare = word.trim_end_matches([' ', ',', ')', ':']);
            text += &match bare
                .split_once(':')
                .and_then(|(file, number)| source_line(file, number))
            {
                Some(code) => word.replace(bare, &code),
                None if bare.starts_with("0x") && bare.len() > 4 => word.replace(bare, "0x…"),
                None if previous == "(process " => word.replace(bare, "…"),
                None => word.into(),
            };
            previous = word;
        }
        text += "\n";
    }
    text
}

fn source_line(file: &str, number: &str) -> Option<String> {
    let text = fs::read_to_string(source("tests/conformance/samples").join(file)).ok()?;
    let line = text.lines().nth(number.parse::<usize>().ok()? - 1)?;
    let code: String = line
        .trim()
        .trim_start_matches("static const char *")
        .chars()
        .take(64)
        .collect();
    Some(format!("{file}: {}", code.trim_end()))
}
