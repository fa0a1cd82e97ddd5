//! Reading the findings of reports, and adding up their repeats.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use serde::Deserialize;

use softverbs_model::text::plain;
use softverbs_model::text_file::{self, FileError};
use softverbs_observe::check::connections;
use softverbs_observe::check::finding::{Finding, StackFrame, VERSION};
use softverbs_observe::check::rule::Severity;

/// The exit status after an error was found.
pub const FOUND_ERRORS: i32 = 66;

/// The rule, the severity, the message and the blamed call: the same mistake, in whichever process.
type Identity = (String, Severity, String, Vec<StackFrame>);

/// Findings in the order in which they came, with their repeats counted.
#[derive(Default)]
pub struct Findings {
    all: Vec<Finding>,
    places: HashMap<Identity, usize>,
}

impl Findings {
    /// Adds a finding, and returns whether it is the first of its kind.
    pub fn add(&mut self, finding: Finding) -> bool {
        let (rule, message) = (finding.rule.clone(), finding.message.clone());
        match self.places.entry((
            rule,
            finding.severity,
            message,
            finding.blamed_frames().into(),
        )) {
            Entry::Occupied(place) => {
                let count = &mut self.all[*place.get()].count;
                *count = count.saturating_add(finding.count);
                false
            }
            Entry::Vacant(place) => {
                place.insert(self.all.len());
                self.all.push(finding);
                true
            }
        }
    }

    pub fn as_slice(&self) -> &[Finding] {
        &self.all
    }

    pub fn has_errors(&self) -> bool {
        (self.all.iter()).any(|finding| finding.severity == Severity::Error)
    }
}

impl FromIterator<Finding> for Findings {
    fn from_iter<I: IntoIterator<Item = Finding>>(findings: I) -> Self {
        let mut all = Self::default();
        for finding in findings {
            all.add(finding);
        }
        all
    }
}

/// A line of a report.
pub enum Line {
    Finding(Finding),
    Connection(connections::Line),
}

/// The lines of a report that are not empty, with their numbers.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, Result<Line, FileError>)> {
    let lines = text_file::lines(text).filter(|(_, line)| !line.trim().is_empty());
    lines.map(|(number, line)| {
        (
            number,
            parse(line).map_err(|why| FileError::at(number, why)),
        )
    })
}

/// The version is read first, since a newer line may have any members.
fn parse(line: &str) -> Result<Line, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let refuse = |error: serde_json::Error| {
        let text = error.to_string();
        // The parser sees one line at a time, so the position that it appends would mislead.
        let position = format!(" at line {} column {}", error.line(), error.column());
        let cause = text.strip_suffix(&position).unwrap_or(&text);
        format!("this is not a finding: {}", plain(cause))
    };
    let Versioned { version } = serde_json::from_str(line).map_err(refuse)?;
    if version == u64::from(VERSION) {
        return serde_json::from_str(line)
            .map(Line::Finding)
            .map_err(refuse);
    }
    text_file::check_version(Some(version), connections::VERSION.into())
        .map_err(|why| format!("version is {version}: {why}"))?;
    serde_json::from_str(line)
        .map(Line::Connection)
        .map_err(refuse)
}
