//! Findings as text for a terminal.

use std::env;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::finding::{Finding, Stack, StackFrame};
use super::frames::{file_name, without_parameters};
use super::rule::Severity;
use super::terminal::{Brush, Colour};
use softverbs_model::text::{counted, plain};

/// The most frames shown of each stack: in a note, and in a warning or an error.
const SHOWN: (usize, usize) = (2, 6);
/// The widest that the column of function names grows. A longer name overflows it.
const NAME_WIDTH: usize = 32;
const LINE_WIDTH: usize = 100;

pub struct Style {
    brush: Brush,
    /// A source file under this directory is shown by its relative path, any other by its name.
    directory: PathBuf,
}

impl Style {
    pub fn of(stream: &impl IsTerminal) -> Self {
        Self {
            brush: Brush::of(stream),
            directory: env::current_dir().unwrap_or_default(),
        }
    }

    fn title(&self, finding: &Finding) -> String {
        let colour = match finding.severity {
            Severity::Error => Colour::Red,
            Severity::Warning => Colour::Yellow,
            Severity::Note => Colour::Green,
        };
        self.brush.paint(
            colour,
            &format!("{}[{}]", finding.severity.name(), plain(&finding.rule)),
        )
    }

    fn place(&self, frame: &StackFrame) -> String {
        plain(&match (&frame.file, frame.line) {
            (Some(file), Some(line)) => {
                let near = Path::new(file).strip_prefix(&self.directory).ok();
                format!(
                    "{}:{line}",
                    near.and_then(Path::to_str).unwrap_or(file_name(file))
                )
            }
            _ => format!("{}+{:#x}", file_name(&frame.module), frame.offset),
        })
    }

    /// Renders a finding in full, followed by an empty line.
    pub fn finding(&self, finding: &Finding) -> String {
        let message = self
            .brush
            .paint(Colour::Usual, &format!(": {}", plain(&finding.message)));
        let mut lines = vec![self.title(finding) + &message];
        let mut facts = finding.facts.iter().map(|fact| plain(fact));
        let process = format!("process {}", finding.pid);
        let first = facts.next().map(|fact| format!("{fact} ({process})"));
        lines.extend(
            [first.unwrap_or(process)]
                .into_iter()
                .chain(facts)
                .map(|fact| wrap(&fact)),
        );
        lines.extend(self.stacks(finding));
        if !finding.hardware.is_empty() {
            lines.push(wrap(&plain(&finding.hardware)));
        }
        if !finding.help.is_empty() {
            let help = wrap(&format!("help: {}", plain(&finding.help)));
            lines.push(help.replacen("help", &self.brush.paint(Colour::Cyan, "help"), 1));
        }
        lines.join("\n") + "\n\n"
    }

    fn stacks(&self, finding: &Finding) -> Vec<String> {
        let mut rows = Vec::new();
        for (index, Stack { label, pid, frames }) in finding.stacks.iter().enumerate() {
            let most = if finding.severity == Severity::Note {
                SHOWN.0
            } else {
                SHOWN.1
            };
            // Leave out the callers that this stack shares with the first, which has shown them.
            let shared = frames
                .iter()
                .rev()
                .zip(finding.blamed_frames().iter().rev());
            let shared = shared
                .take_while(|(ours, first)| index > 0 && ours == first)
                .count();
            let most = most.min(frames.len() - shared).max(1);
            for (depth, frame) in frames.iter().take(most).enumerate() {
                let (mut heading, mut place) = (String::new(), self.place(frame));
                if depth == 0 {
                    heading = format!("{} at", plain(label));
                }
                if depth == 0 && *pid != finding.pid {
                    place += &format!("  (process {pid})");
                }
                rows.push([heading, function(frame), place]);
            }
        }
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let (labels, names) = (width(0).unwrap_or(0), width(1).unwrap_or(0).min(NAME_WIDTH));
        let line = |[label, name, place]: &[String; 3]| {
            let label = self.brush.paint(Colour::Blue, &format!("{label:labels$}"));
            format!("  {label}  {name:names$}  {place}")
        };
        rows.iter().map(line).collect()
    }

    /// Renders the totals, and then one line for each finding with its count.
    pub fn summary(&self, findings: &[Finding]) -> String {
        let mut sorted: Vec<_> = findings.iter().collect();
        sorted.sort_by_key(|finding| finding.severity);
        let totals = [Severity::Error, Severity::Warning, Severity::Note].map(|severity| {
            let same = findings
                .iter()
                .filter(|finding| finding.severity == severity);
            counted(same.count() as u64, severity.name())
        });
        let mut text = self.brush.paint(
            Colour::Usual,
            &format!("softverbs check: {}", totals.join(", ")),
        ) + "\n";
        for finding in &sorted {
            text += &format!("  {}", self.title(finding));
            if let Some(frame) = finding.blamed_frames().first() {
                text += &format!(" in {} at {}", function(frame), self.place(frame));
            }
            if finding.count > 1 {
                text += &format!(", {} times", finding.count);
            }
            text += "\n";
        }
        if let Some(worst) = sorted
            .first()
            .filter(|worst| worst.severity != Severity::Note)
        {
            text += &format!(
                "For more, run `softverbs explain {}`.\n",
                plain(&worst.rule)
            );
        }
        text
    }
}

fn function(frame: &StackFrame) -> String {
    plain(without_parameters(frame.function.as_deref().unwrap_or("?")))
}

fn wrap(text: &str) -> String {
    let (mut wrapped, mut column) = (String::from(" "), 1);
    for word in text.split(' ') {
        if column > 3 && column + 1 + word.len() > LINE_WIDTH {
            wrapped += "\n   ";
            column = 3;
        }
        wrapped.extend([" ", word]);
        column += 1 + word.len();
    }
    wrapped
}
