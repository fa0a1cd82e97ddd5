//! `softverbs run`.

use std::ffi::OsString;

use clap::ValueHint;

use super::environment::Environment;
use super::options::DeviceOptions;
use super::require::{self, RequireFlags};
use super::variables::Variables;
use super::{Failure, exec};

#[derive(clap::Args)]
pub struct RunFlags {
    #[command(flatten)]
    pub device: DeviceOptions,
    #[command(flatten)]
    pub require: RequireFlags,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

pub fn run(flags: &RunFlags) -> Result<i32, Failure> {
    let environment = Environment::prepare(&flags.device, &Variables::default(), None)?;
    let mut child = environment.command(&flags.command);
    if !flags.require.are_given() {
        return Err(Failure::Exec(flags.command[0].clone(), exec(&mut child)));
    }
    let finished = require::watch(&flags.require, &mut child, || {})?;
    finished.complain();
    Ok(finished.end())
}
