//! `softverbs ps` and `softverbs top`.
//!
//! A [`snapshot`] copies the state of the processes' arenas, [`diagnosis`] finds what could be stuck in
//! it, and a [`report`] compares two snapshots: only what has not moved between them is stuck.

mod diagnosis;
pub mod ps;
mod report;
mod snapshot;
mod system;
pub mod text;
pub mod top;

use softverbs_model::settings::FABRIC;

/// Which processes to show.
#[derive(clap::Args)]
pub struct Filter {
    /// Show only these processes
    #[arg(value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Show only processes on this fabric [default: those of all fabrics]
    #[arg(long, value_name = "NAME", env = FABRIC, hide_env_values = true)]
    fabric: Option<String>,
}

impl Filter {
    fn fabric(&self) -> Option<&str> {
        self.fabric.as_deref().filter(|name| !name.is_empty())
    }

    fn matches(&self, pid: u32) -> bool {
        self.pids.is_empty() || self.pids.contains(&pid)
    }

    fn on_fabric(&self) -> String {
        let on = self.fabric().map(|name| format!(" on fabric {name:?}"));
        on.unwrap_or_default()
    }

    /// The message to print if no process matches.
    fn no_match_message(&self) -> String {
        let which = match self.pids.is_empty() {
            true => "No process of yours",
            false => "None of these processes",
        };
        format!("{which} has a device open{}.", self.on_fabric())
    }
}
