//! `softverbs report` and `softverbs explain`.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use super::Failure;
use super::check::{PolicyFlags, resolve};
use super::progress::Progress;
use crate::check::finding::Finding;
use crate::check::render::Style;
use crate::check::rule::{Rule, Severity};
use crate::check::suppressions::Suppressions;

/// The exit status after an error was found.
pub const FOUND_ERRORS: i32 = 66;

const RULES: &str = include_str!("../../docs/rules.md");

/// Findings in the order in which they came, with their repeats counted.
#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    /// Says whether it is new.
    pub fn add(&mut self, finding: Finding) -> bool {
        if let Some(known) = self.0.iter_mut().find(|known| known.repeats(&finding)) {
            known.count = known.count.saturating_add(finding.count);
            return false;
        }
        self.0.push(finding);
        true
    }

    pub fn has_errors(&self) -> bool {
        self.0
            .iter()
            .any(|finding| finding.severity == Severity::Error)
    }
}

/// The lines of a report, with their numbers.
pub fn lines(text: &[u8]) -> impl Iterator<Item = (usize, Result<Finding, String>)> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let lines = (1..).zip(text.split(|byte| *byte == b'\n'));
    lines
        .filter(|(_, line)| !line.trim_ascii().is_empty())
        .map(|(number, line)| (number, Finding::parse(line)))
}

pub fn run(files: &[PathBuf], flags: &PolicyFlags, generates: bool) -> Result<i32, Failure> {
    let policy = resolve(&flags.variables())?.unwrap_or_default().0.policy;
    let (mut findings, mut problems) = (Findings::default(), Vec::new());
    let mut progress = Progress::start();
    for (place, path) in (1..).zip(files) {
        let text = fs::read(path)
            .inspect_err(|error| problems.push(format!("cannot read {path:?}: {error}")));
        let mut bad_lines = Vec::new();
        for (number, line) in lines(&text.unwrap_or_default()) {
            progress.show(format_args!(
                "report {place} of {}, line {number}",
                files.len()
            ));
            match line {
                Ok(finding) => _ = policy.apply(finding).map(|finding| findings.add(finding)),
                Err(why) => bad_lines.push(format!("{path:?}, line {number}: {why}")),
            }
        }
        problems.extend(bad_lines.into_iter().take(3));
    }
    drop(progress);
    let style = Style::of(&io::stdout());
    let text = match generates {
        true => Suppressions::generate(&findings.0),
        false if findings.0.is_empty() && !problems.is_empty() => String::new(),
        false => {
            findings
                .0
                .iter()
                .map(|finding| style.finding(finding))
                .collect::<String>()
                + &style.summary(&findings.0)
        }
    };
    io::stdout()
        .write_all(text.as_bytes())
        .map_err(Failure::Output)?;
    // What could be read is shown, but a damaged report gives no verdict.
    match problems.is_empty() {
        false => Err(Failure::Option(problems.join("\nsoftverbs: "))),
        true if findings.has_errors() && !generates => Ok(FOUND_ERRORS),
        true => Ok(0),
    }
}

/// A rule's section of `docs/rules.md`, without its heading.
fn section(rule: Rule) -> &'static str {
    let after = RULES
        .split_once(&format!("\n### {rule}\n"))
        .unwrap_or_default()
        .1;
    after.split("\n##").next().unwrap_or_default().trim()
}

/// The section of one rule, or the first sentence of each.
pub fn explain(rule: Option<Rule>) -> String {
    let summary = |rule: &Rule| {
        let first = section(*rule).split("\n\n").next().unwrap_or_default();
        format!("{:24}{}\n", rule.name(), first.replace('\n', " "))
    };
    match rule {
        Some(rule) => format!("{rule}\n\n{}\n", section(rule)),
        None => Rule::ALL.iter().map(summary).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_each_rule_once_and_in_order() {
        let headings: Vec<_> = RULES
            .lines()
            .filter_map(|line| line.strip_prefix("### "))
            .collect();
        assert_eq!(
            headings,
            Rule::ALL.iter().map(|rule| rule.name()).collect::<Vec<_>>()
        );
        assert!(Rule::ALL.iter().all(|rule| section(*rule).contains("\n\n")));
    }
}
