//! The `softverbs` command.

#![forbid(unsafe_code)]

mod libraries;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use clap::Parser;

#[derive(Parser)]
#[command(version, about)]
enum Cli {
    /// Run a command with the software RDMA device
    Run {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
}

/// The entry point of the `softverbs` executable. It is no part of the crate's API.
pub fn main() -> ExitCode {
    let Cli::Run { command } = Cli::parse();
    let error = match libraries::unpack() {
        Ok(directory) => {
            let preload = libraries::FILES.map(|(name, _)| directory.join(name).into_os_string());
            Command::new(&command[0])
                .args(&command[1..])
                .env("LD_PRELOAD", preload.join(":".as_ref()))
                .exec()
        }
        Err(error) => error,
    };
    eprintln!("softverbs: {error}");
    ExitCode::from(125)
}
