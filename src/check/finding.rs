//! A finding, which is one line of a report.

use serde::{Deserialize, Serialize};

use super::rule::Severity;
pub use crate::os::symbols::Frame;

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
    pub frames: Vec<Frame>,
}

impl Finding {
    /// Reads one line of a report.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub fn parse(line: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let refuse = |error: serde_json::Error| {
            let text = error.to_string();
            let cause = text.split(" at line ").next().unwrap_or_default();
            format!("this is not a finding: {}", cause.escape_debug())
        };
        match serde_json::from_slice(line).map_err(refuse)? {
            Versioned { version: VERSION } => serde_json::from_slice(line).map_err(refuse),
            Versioned { version } => Err(format!(
                "the finding has version {version}, and this softverbs reads version {VERSION}"
            )),
        }
    }

    /// The frames of the call that is blamed.
    pub fn culprit(&self) -> &[Frame] {
        self.stacks.first().map_or(&[], |stack| &stack.frames)
    }

    /// Whether it is the same mistake, perhaps made by another process.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub fn repeats(&self, other: &Self) -> bool {
        (&self.rule, self.severity, &self.message, self.culprit())
            == (&other.rule, other.severity, &other.message, other.culprit())
    }
}

/// The last part of a path.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A function's name, without the list of parameters that a C++ name ends with.
pub fn without_parameters(name: &str) -> &str {
    let bare = name.trim_end_matches(" const");
    let mut depth = 0;
    let start = bare.rfind(|c| {
        depth += i32::from(c == ')') - i32::from(c == '(');
        depth == 0
    });
    let before = start.filter(|_| bare.ends_with(')')).map(|at| &bare[..at]);
    before
        .filter(|before| !before.ends_with("operator"))
        .unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_list_of_a_name_is_its_parameters() {
        for (name, bare) in [
            ("pool_init", "pool_init"),
            (
                "(anonymous namespace)::f(void (*)(int)) const",
                "(anonymous namespace)::f",
            ),
            ("Task::operator()(int)", "Task::operator()"),
            ("operator()", "operator()"),
            ("invoke<main()::<lambda()> >", "invoke<main()::<lambda()> >"),
        ] {
            assert_eq!(without_parameters(name), bare);
        }
    }
}
