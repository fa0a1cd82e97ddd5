//! Removes the races that two stock programs have with themselves, on any device.
//!
//! A retry would also hide a race in softverbs that has the same symptom. Instead, a small preloaded
//! library delays the call that could come too early, and then every failure counts.

use std::process::Command;

use super::{Host, compile};

impl Host {
    /// Prepares a `command` of this host that runs the stock program in `line`, if that program has a
    /// race of its own. The program's server runs on `server`.
    pub fn remove_own_race(&self, command: &mut Command, line: &str, server: &Host) {
        let program = match line {
            _ if line.starts_with("rping") => "rping",
            _ if line.starts_with("ib_") && line.contains(" -R") => "perftest",
            _ => return,
        };
        let source = format!("tests/common/races/{program}.c");
        let library = compile(&format!("{program}.so"), &["-shared", "-fPIC", &source]);
        command.env("LD_PRELOAD", self.reachable(library));
        command.env("LISTENER_FILE", server.home().join("listening"));
    }
}
