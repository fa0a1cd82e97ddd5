//! The report format: each finding is one line of JSON.

use serde::{Deserialize, Serialize};

use super::rule::Severity;
pub use softverbs_os::symbols::StackFrame;

/// The version of a finding's line. Raise it only if an older reader would misread one.
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub version: u32,
    /// The rule's name. It is a string because a later release may report rules that this one
    /// lacks.
    pub rule: String,
    pub severity: Severity,
    pub message: String,
    pub pid: u32,
    #[serde(default)]
    pub facts: Vec<String>,
    /// The calls involved, with the offending call first.
    pub stacks: Vec<Stack>,
    /// What a hardware adapter would do in this situation.
    #[serde(default)]
    pub hardware: String,
    #[serde(default)]
    pub help: String,
    /// How often the finding occurred. This field must stay last: the writer pads the line after
    /// it, and updates it in place.
    #[serde(default = "once")]
    pub count: u64,
}

fn once() -> u64 {
    1
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    /// What happened at this call, such as "posted".
    pub label: String,
    pub pid: u32,
    pub frames: Vec<StackFrame>,
}

impl Finding {
    /// The frames of the offending call.
    pub fn blamed_frames(&self) -> &[StackFrame] {
        self.stacks.first().map_or(&[], |stack| &stack.frames)
    }

    /// The frame of that call at which the program's own code begins.
    pub fn blamed_frame(&self) -> Option<&StackFrame> {
        super::frames::blamed(self.blamed_frames())
    }
}
