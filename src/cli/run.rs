//! `softverbs run`.

use std::ffi::OsString;
use std::io;
use std::process::Command;

use clap::ValueHint;

use super::Failure;
use super::environment::Environment;
use super::options::DeviceOptions;
use super::require::{self, RequireFlags};
use super::variables::Variables;

/// Replaces this process with a command, and returns only if that fails.
pub type Exec = fn(&mut Command) -> io::Error;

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

pub fn run(flags: &RunFlags, exec: Exec) -> Result<i32, Failure> {
    let environment = Environment::prepare(&flags.device, &Variables::default(), None)?;
    let mut child = environment.command(&flags.command);
    if !flags.require.are_given() {
        return Err(Failure::Exec(flags.command[0].clone(), exec(&mut child)));
    }
    let finished = require::watch(&flags.require, &mut child, || {})?;
    finished.complain();
    Ok(finished.end())
}
