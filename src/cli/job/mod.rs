//! Runs a command as our child, and watches the job: the command and all that it starts.

mod require;
mod timeout;

use std::process::{Command, ExitStatus};
use std::time::Duration;

pub use self::require::Requirement;
use self::require::Requirements;
use self::timeout::Deadline;
use crate::{Failure, say};
use softverbs_os::supervise::{end_like, supervise};

/// The exit status if a requirement is not met.
const UNMET: i32 = 67;
/// The exit status after `--timeout`, as of `timeout`(1).
const TIMED_OUT: i32 = 124;

#[derive(clap::Args)]
pub struct JobFlags {
    /// Fail with status 67 unless this has happened, in any of COMMAND's processes
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    require: Vec<Requirement>,
    /// After this long, say what the job is waiting for, end it, and exit with 124
    #[arg(long, value_name = "SECONDS", value_parser = timeout::parse)]
    timeout: Option<Duration>,
}

impl JobFlags {
    /// Whether the command needs us as its parent.
    pub fn need_a_parent(&self) -> bool {
        self.timeout.is_some() || self.require.iter().any(|it| *it != Requirement::None)
    }
}

/// A command that has run as our child.
pub struct Finished {
    status: ExitStatus,
    has_timed_out: bool,
    unmet: Vec<String>,
}

/// Runs `command` to its end, and calls `tick` often meanwhile. Without `--require`, the job must meet
/// the `default` requirement.
pub fn watch(
    flags: &JobFlags,
    default: Requirement,
    command: &mut Command,
    mut tick: impl FnMut(),
) -> Result<Finished, Failure> {
    let mut requirements = Requirements::new(&flags.require, default, command)?;
    let deadline = flags.timeout.map(Deadline::start).transpose()?;
    let mut has_timed_out = false;
    let status = supervise(command, || {
        requirements.update();
        tick();
        if let Some(deadline) = deadline
            .as_ref()
            .filter(|it| !has_timed_out && it.has_passed())
        {
            has_timed_out = true;
            deadline.explain();
            deadline.end_job();
        }
    });
    let status = status.map_err(|error| Failure::Exec(command.get_program().into(), error))?;
    requirements.update();
    Ok(Finished {
        status,
        has_timed_out,
        unmet: requirements.unmet(),
    })
}

impl Finished {
    /// Names the requirements that are not met.
    pub fn complain(&self) {
        self.unmet.iter().for_each(say);
    }

    /// The status to exit with. A command that has failed keeps its own status, or its signal.
    pub fn end(self) -> i32 {
        if self.has_timed_out {
            TIMED_OUT
        } else if self.status.success() && !self.unmet.is_empty() {
            UNMET
        } else {
            end_like(self.status)
        }
    }

    /// The status to exit with when the checker has found an error. A timeout takes precedence.
    pub fn end_with(self, status: i32) -> i32 {
        if self.has_timed_out {
            TIMED_OUT
        } else {
            status
        }
    }
}
