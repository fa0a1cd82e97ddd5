//! Findings as text for a terminal.

use std::env;
use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::finding::{Finding, Stack, StackFrame};
use super::frames::{file_name, library, without_parameters};
use super::rule::Severity;
use super::terminal::{Brush, Colour};
use softverbs_model::text::{counted, plain};

/// How many of the program's frames a stack shows by default, in a note and in other findings.
const NOTE_FRAMES: usize = 2;
const FINDING_FRAMES: usize = 6;
/// The widest that the column of function names grows. A longer name overflows it.
const NAME_WIDTH: usize = 32;
const LINE_WIDTH: usize = 100;

/// How much of each stack is shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StackDepth {
    #[default]
    BySeverity,
    /// This many frames of the program's own code. Library frames between them are folded.
    Frames(NonZeroUsize),
    /// Every frame, with none folded.
    All,
}

impl FromStr for StackDepth {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            all if all.eq_ignore_ascii_case("all") => Ok(Self::All),
            count => {
                (count.parse().map(Self::Frames)).or(Err("it must be a number from 1 up, or all"))
            }
        }
    }
}

pub struct Style {
    depth: StackDepth,
    brush: Brush,
    /// A source file under this directory is shown by its relative path, any other by its name.
    directory: PathBuf,
}

impl Style {
    pub fn of(stream: &impl IsTerminal) -> Self {
        Self {
            depth: StackDepth::default(),
            brush: Brush::of(stream),
            directory: env::current_dir().unwrap_or_default(),
        }
    }

    pub fn with_depth(self, depth: StackDepth) -> Self {
        Self { depth, ..self }
    }

    /// Renders a stack by itself, as a line for each function.
    pub fn stack(&self, frames: &[StackFrame]) -> Vec<String> {
        let rows = self.frame_rows(frames, 0, Severity::Error);
        let width = rows.iter().map(|[name, _]| name.chars().count()).max();
        let width = width.unwrap_or(0).min(NAME_WIDTH);
        rows.iter()
            .map(|[name, place]| format!("{name:width$}  {place}"))
            .collect()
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
            // Leave out the callers that this stack shares with the first, which has shown them.
            let shared = frames
                .iter()
                .rev()
                .zip(finding.blamed_frames().iter().rev());
            let shared = shared
                .take_while(|(ours, first)| index > 0 && ours == first)
                .count();
            let shown = self.frame_rows(frames, shared, finding.severity);
            for (depth, [name, mut place]) in shown.into_iter().enumerate() {
                let mut heading = String::new();
                if depth == 0 {
                    heading = format!("{} at", plain(label));
                }
                if depth == 0 && *pid != finding.pid {
                    place += &format!("  (process {pid})");
                }
                rows.push([heading, name, place]);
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

    /// The function and the place of each row of one stack. The last `shared` frames are left out,
    /// unless the blamed frame is among them.
    fn frame_rows(
        &self,
        frames: &[StackFrame],
        shared: usize,
        severity: Severity,
    ) -> Vec<[String; 2]> {
        let row = |frame| [function(frame), self.place(frame)];
        let most = match self.depth {
            StackDepth::All => return frames.iter().map(row).collect(),
            StackDepth::Frames(count) => count.get(),
            StackDepth::BySeverity if severity == Severity::Note => NOTE_FRAMES,
            StackDepth::BySeverity => FINDING_FRAMES,
        };
        let unshared = frames.len() - shared;
        let own = (0..frames.len()).filter(|at| library(&frames[*at]).is_none());
        let (mut rows, mut next) = (Vec::new(), 0);
        for at in own.take(most) {
            if at >= unshared && !rows.is_empty() {
                break;
            }
            match &frames[next..at] {
                [] => {}
                [single] => rows.push(row(single)),
                several => rows.push(["...".into(), folded(several)]),
            }
            rows.push(row(&frames[at]));
            next = at + 1;
        }
        if rows.is_empty() {
            // The stack has only library frames, so they are all that there is to show.
            rows.extend(frames.iter().take(most.min(unshared).max(1)).map(row));
        }
        rows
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
            if let Some(frame) = finding.blamed_frame() {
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

/// Such as "7 frames of libuct.so.0, libucp.so.0".
fn folded(frames: &[StackFrame]) -> String {
    let mut names = Vec::new();
    for name in frames.iter().filter_map(library) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    plain(&format!("{} frames of {}", frames.len(), names.join(", ")))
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
