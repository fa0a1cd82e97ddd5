//! `softverbs run`.

use std::ffi::OsString;

use clap::ValueHint;

use super::environment::Environment;
use super::job::{self, JobFlags, Requirement};
use super::options::DeviceOptions;
use super::variables::Variables;
use super::{Failure, exec};

#[derive(clap::Args)]
pub struct RunFlags {
    #[command(flatten)]
    pub device: DeviceOptions,
    #[command(flatten)]
    pub job: JobFlags,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

pub fn run(flags: &RunFlags) -> Result<i32, Failure> {
    let environment = Environment::prepare(&flags.device, &Variables::default(), None)?;
    let mut child = environment.command(&flags.command);
    if !flags.job.need_a_parent() {
        return Err(Failure::Exec(flags.command[0].clone(), exec(&mut child)));
    }
    let finished = job::watch(&flags.job, Requirement::None, &mut child, &mut ())?;
    finished.complain();
    Ok(finished.end())
}
