//! The `softverbs` command.

#![forbid(unsafe_code)]

mod check;
mod doctor;
mod environment;
mod explain;
mod failure;
mod faults;
mod findings;
mod grammar;
mod inject;
mod libraries;
mod live;
mod manual;
mod options;
mod profile;
mod program;
mod progress;
mod report;
mod require;
mod run;
mod valgrind;
mod variables;

use std::fmt::Display;
use std::io::{self, Write};

use clap::Parser;

use self::environment::Environment;
use self::failure::Failure;
use self::grammar::{Action, Cli};
use self::run::Exec;
use self::variables::Variables;

/// Runs the `softverbs` command, and returns its exit status. It is no part of the crate's API.
pub fn main(exec: Exec) -> i32 {
    let action = Cli::parse().action;
    variables::unknown().into_iter().for_each(say);
    perform(action, exec).unwrap_or_else(|failure| {
        say(&failure);
        failure.status()
    })
}

/// A line on stderr.
fn say(text: impl Display) {
    let _ = io::stderr().write_all(format!("softverbs: {text}\n").as_bytes());
}

fn print(text: impl AsRef<[u8]>) -> Result<(), Failure> {
    (io::stdout().write_all(text.as_ref())).map_err(Failure::Output)
}

/// Gives the exit status.
fn perform(action: Action, exec: Exec) -> Result<i32, Failure> {
    let done = match action {
        Action::Run(flags) => return run::run(&flags, exec),
        Action::Check { run, flags } => return check::run(&run, &flags),
        Action::Report(flags) => return report::run(&flags),
        Action::Inject(flags) => return inject::run(&flags),
        Action::Ps(flags) => return live::ps::run(&flags),
        Action::Top(flags) => return live::top::run(&flags),
        Action::Doctor { device } => return doctor::run(&device),
        Action::Env {
            device,
            format,
            prefix,
        } => {
            let environment =
                Environment::prepare(&device, &Variables::default(), prefix.as_deref());
            print(environment?.write(format)?)
        }
        Action::Header => print(include_bytes!("../../include/softverbs.h")),
        Action::Profile { action } => print(profile::perform(action)?),
        Action::Explain { rule } => print(explain::text(rule)),
        Action::Completions { shell } => print(manual::completions(shell)),
        Action::Man { directory } => {
            manual::write_pages(&directory).map_err(|error| Failure::Write(directory, error))
        }
    };
    done.map(|()| 0)
}
