//! Files of version 1 always load with nothing lost, and those of a later version are refused.
//!
//! The files in `data/version-1` never change. The profile there is read by the model's own tests.

use std::fs;

use crate::common::{Host, Outcome, Run};

const REPORT: &str = include_str!("../data/version-1/report.jsonl");
const SUPPRESSIONS: &str = include_str!("../data/version-1/suppressions.txt");
const FAULTS: &str = include_str!("../data/version-1/faults.txt");

/// Runs `softverbs WORDS`, with `bytes` in `file` and the report in `report`.
fn with_file(bytes: impl AsRef<[u8]>, words: &str) -> Outcome {
    let host = Host::local();
    fs::write(host.home().join("file"), bytes).unwrap();
    fs::write(host.home().join("report"), REPORT).unwrap();
    host.softverbs().args(words.split(' ')).finish()
}

#[test]
fn a_report_is_shown_with_all_its_members() {
    let outcome = with_file("", "report report");
    assert_eq!(outcome.status.code(), Some(66), "{outcome}");
    let shown = Vec::from_iter(outcome.stdout.split_whitespace()).join(" ");
    for part in [
        "error[stale-registration]: RDMA read into memory that was unmapped after it was registered",
        "12 bytes at 0x7f3a1c000000, lkey 0x1a2b3c4d (process 4711) the region is 4096 bytes",
        "posted at fetch_page stale.c:45 main stale.c:83",
        "registered at ? libpool.so.1+0x2a10 (process 4712)",
        "An adapter keeps the old pages. help: deregister before the memory is given back",
        "3 errors, 3 warnings, 1 note",
        "stale.c:45, 288 times",
    ] {
        assert!(shown.contains(part), "{part:?} is not in {outcome}");
    }
}

#[test]
fn each_suppression_covers_its_finding() {
    let outcome = with_file(SUPPRESSIONS, "report --suppressions file report");
    let left = "1 error, 0 warnings, 0 notes\n  error[stale-registration]";
    assert!(outcome.stdout.contains(left), "{outcome}");
}

#[test]
fn each_fault_reaches_the_program() {
    let outcome = with_file(FAULTS, "run --fault @file printenv SOFTVERBS_FAULT");
    let specs = FAULTS
        .lines()
        .skip(2)
        .flat_map(|line| line.split_whitespace().next());
    assert_eq!(
        outcome.stdout.trim(),
        Vec::from_iter(specs).join(";"),
        "{outcome}"
    );
}

#[test]
fn a_file_that_windows_has_saved_gives_the_same_result() {
    for (text, words) in [
        (REPORT, "report file"),
        (SUPPRESSIONS, "report --suppressions file report"),
        (FAULTS, "run --fault @file printenv SOFTVERBS_FAULT"),
        (
            include_str!("../data/version-1/profile.toml"),
            "profile show ./file",
        ),
    ] {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let wide = Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes));
        let expected = with_file(text, words).stdout;
        assert!(!expected.is_empty());
        for bytes in [saved.into_bytes(), wide] {
            let outcome = with_file(bytes, words);
            assert_eq!(outcome.stdout, expected, "{outcome}");
        }
    }
}

#[test]
fn a_newer_file_is_refused_by_its_version_and_not_by_what_is_new_in_it() {
    for (text, words) in [
        ("version 2\nnew-rule {", "report --suppressions file report"),
        ("version 2\nnew=fault", "run --fault @file true"),
        ("version = 2\n[new]", "run --profile ./file true"),
    ] {
        let outcome = with_file(text, words);
        let cause =
            "line 1: version is 2: the file is for a newer softverbs; this one reads version 1";
        assert!(outcome.stderr.contains(cause), "{outcome}");
        assert_eq!(outcome.status.code(), Some(2), "{outcome}");
    }
    let outcome = with_file(r#"{"rule":7,"version":3}"#, "report file");
    let cause = "line 1: version is 3: the file is for a newer softverbs; this one reads version 2";
    assert!(outcome.stderr.contains(cause), "{outcome}");
}

#[test]
fn a_file_without_an_end_is_refused() {
    for words in [
        "check --suppressions /dev/zero true",
        "run --fault @/dev/zero true",
        "profile show /dev/zero",
        "profile import /dev/zero",
    ] {
        let outcome = with_file("", words);
        assert!(
            outcome.stderr.contains("the file has more than"),
            "{outcome}"
        );
        assert_eq!(outcome.status.code(), Some(2), "{outcome}");
    }
}
