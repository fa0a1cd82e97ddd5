//! A finding, which is one line of a report.

use serde::{Deserialize, Serialize};

use super::rule::Severity;
pub use softverbs_os::symbols::StackFrame;

/// Changes only if a reader of the last version would misunderstand a line.
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub version: u32,
    /// A later release may have rules that this one lacks.
    pub rule: String,
    pub severity: Severity,
    pub message: String,
    pub pid: u32,
    #[serde(default)]
    pub facts: Vec<String>,
    /// The first is the call that is blamed.
    pub stacks: Vec<Stack>,
    /// What an adapter would do.
    #[serde(default)]
    pub hardware: String,
    #[serde(default)]
    pub help: String,
    /// How often it happened. It comes last, where a report has room for it to grow.
    #[serde(default = "once")]
    pub count: u64,
}

fn once() -> u64 {
    1
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    /// What happened there, such as "posted".
    pub label: String,
    pub pid: u32,
    pub frames: Vec<StackFrame>,
}

impl Finding {
    /// The frames of the call that is blamed.
    pub fn culprit(&self) -> &[StackFrame] {
        self.stacks.first().map_or(&[], |stack| &stack.frames)
    }
}
