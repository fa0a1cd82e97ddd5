//! `--require`: a run that has tested nothing does not pass.

use std::env;
use std::io;
use std::process::{Command, ExitStatus};

use tempfile::TempDir;

use super::{Failure, say};
use softverbs_device::fault::job::{self, Tally};
use softverbs_model::injection::Injections;
use softverbs_model::settings::FAULT;
use softverbs_os::supervise::{end_like, supervise};

/// The exit status if a requirement is not met.
const UNMET: i32 = 67;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Requirement {
    /// A device has carried a message
    Traffic,
    /// There was a fault, and each one has fired
    Faults,
}

#[derive(clap::Args)]
pub struct RequireFlags {
    /// Fail with status 67 unless this has happened, in any of COMMAND's processes
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    require: Vec<Requirement>,
}

impl RequireFlags {
    pub fn are_given(&self) -> bool {
        !self.require.is_empty()
    }
}

/// A command that has run as our child.
pub struct Finished {
    status: ExitStatus,
    unmet: Vec<String>,
}

/// Runs `command` to its end, and calls `tick` often meanwhile.
pub fn watch(
    flags: &RequireFlags,
    command: &mut Command,
    mut tick: impl FnMut(),
) -> Result<Finished, Failure> {
    let watch = || listen(command).map_err(Failure::Watch);
    let mut job = flags.are_given().then(watch).transpose()?;
    let mut update = || job.as_mut().map_or((), |(tally, _)| tally.update());
    let status = supervise(command, || {
        update();
        tick();
    });
    let status = status.map_err(|error| Failure::Exec(command.get_program().into(), error))?;
    update();
    let unmet = job.map_or(Vec::new(), |(tally, _)| unmet(flags, &tally));
    Ok(Finished { status, unmet })
}

/// Opens the socket that the job's processes report to. It is bound to a path, since an abstract
/// name cannot be reached from another network namespace.
fn listen(command: &mut Command) -> io::Result<(Tally, TempDir)> {
    let listen_in = |place| -> io::Result<_> {
        let directory = TempDir::with_prefix_in("softverbs-job-", std::path::absolute(place)?)?;
        let path = directory.path().join("socket");
        let tally = Tally::listen(&path)?;
        let outer = env::var_os(job::VARIABLE);
        let paths = outer.iter().flat_map(env::split_paths).chain([path]);
        let paths = env::join_paths(paths).map_err(io::Error::other)?;
        Ok((tally, directory, paths))
    };
    // The path of a socket must be short.
    let (mut tally, directory, paths) =
        listen_in(env::temp_dir()).or_else(|_| listen_in("/tmp".into()))?;
    command.env(job::VARIABLE, paths);
    let given = command.get_envs().find(|(name, _)| *name == FAULT);
    let faults = given.and_then(|(_, specs)| specs?.to_str()?.parse::<Injections>().ok());
    (faults.unwrap_or_default().0.into_iter()).for_each(|fault| tally.add_armed(fault));
    Ok((tally, directory))
}

fn unmet(flags: &RequireFlags, tally: &Tally) -> Vec<String> {
    let mut unmet = Vec::new();
    if flags.require.contains(&Requirement::Traffic) && !tally.has_carried {
        unmet.push(match tally.has_opened {
            true => "--require traffic: the device was opened, but carried nothing".into(),
            false => "--require traffic: no process opened the device".into(),
        });
    }
    if flags.require.contains(&Requirement::Faults) {
        let idle = tally.armed.iter().filter(|fault| !tally.has_fired(fault));
        unmet.extend(idle.map(|fault| format!("--require faults: {fault} never fired")));
        let is_empty = tally.armed.is_empty();
        unmet.extend(is_empty.then(|| "--require faults: no fault was armed".into()));
    }
    unmet
}

impl Finished {
    /// Names the requirements that are not met.
    pub fn complain(&self) {
        self.unmet.iter().for_each(say);
    }

    /// A command that has failed keeps its own status, or its signal.
    pub fn end(self) -> i32 {
        match self.status.success() && !self.unmet.is_empty() {
            true => UNMET,
            false => end_like(self.status),
        }
    }
}
