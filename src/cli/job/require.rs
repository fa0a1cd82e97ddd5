//! `--require`: a run that has tested nothing does not pass.

use std::env;
use std::io;
use std::process::Command;

use tempfile::TempDir;

use crate::Failure;
use softverbs_device::fault::job::{self, Tally};
use softverbs_model::injection::Injections;
use softverbs_model::settings::FAULT;

/// What to try when no process has opened a device.
const NO_DEVICE_HELP: &str = "
  The program may have chosen another transport, or have run where softverbs cannot see it.
  help: select verbs: UCX_TLS=rc,self with `mpirun --mca pml ucx`, or FI_PROVIDER=verbs
  help: behind ssh, sudo or a container, put `softverbs check` directly in front of the program
  help: if this is expected, give `--require none`";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Requirement {
    /// Nothing is required
    None,
    /// A process has opened a device; the default of `check`
    Device,
    /// A device has carried a message
    Traffic,
    /// There was a fault, and each one has fired
    Faults,
}

/// What a job must do, and what it has done so far.
pub struct Requirements {
    wanted: Vec<Requirement>,
    /// The directory holds the socket that the job's processes report to.
    tally: Option<(Tally, TempDir)>,
}

impl Requirements {
    /// Tells `command` where to report, unless nothing is required.
    pub fn new(
        given: &[Requirement],
        default: Requirement,
        command: &mut Command,
    ) -> Result<Self, Failure> {
        let mut wanted = if given.is_empty() {
            vec![default]
        } else {
            given.to_vec()
        };
        wanted.retain(|requirement| *requirement != Requirement::None);
        if !wanted.is_empty() && given.contains(&Requirement::None) {
            return Err(Failure::Input(
                "--require none cannot be combined with a requirement".into(),
            ));
        }
        let tally = (!wanted.is_empty()).then(|| listen(command)).transpose();
        Ok(Self {
            wanted,
            tally: tally.map_err(Failure::Watch)?,
        })
    }

    pub fn update(&mut self) {
        if let Some((tally, _)) = &mut self.tally {
            tally.update();
        }
    }

    /// A message for each way in which the job fell short.
    pub fn unmet(&self) -> Vec<String> {
        let Some((tally, _)) = &self.tally else {
            return Vec::new();
        };
        let mut unmet = Vec::new();
        if self.wanted.contains(&Requirement::Device) && !tally.has_opened {
            unmet.push(format!(
                "no process opened the device, so nothing was tested{NO_DEVICE_HELP}"
            ));
        }
        if self.wanted.contains(&Requirement::Traffic) && !tally.has_carried {
            unmet.push(match tally.has_opened {
                true => "--require traffic: the device was opened, but carried nothing".into(),
                false => "--require traffic: no process opened the device".into(),
            });
        }
        if self.wanted.contains(&Requirement::Faults) {
            let idle = tally.armed.iter().filter(|fault| !tally.has_fired(fault));
            unmet.extend(idle.map(|fault| format!("--require faults: {fault} never fired")));
            let is_empty = tally.armed.is_empty();
            unmet.extend(is_empty.then(|| "--require faults: no fault was armed".into()));
        }
        unmet
    }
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
