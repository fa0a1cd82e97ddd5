//! The `ssh` that is first on a cluster's `PATH`. It asks the manager to run the command.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::{env, io};

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::control::{self, Reply, Run};
use super::files;
use crate::say;

/// The exit status of OpenSSH's client for a failure of its own.
const FAILED: i32 = 255;

/// OpenSSH's options that ask for nothing, or for nothing that a cluster lacks: those without a value,
/// and those with one. Forwarding is not among them, and so is refused.
const SWITCHES: &str = "1246AaCfgKknqTtvXxYy";
const WITH_VALUE: &str = "BbcEeFIilmopS";

fn grammar() -> Command {
    let option = |letter: char| Arg::new(letter.to_string()).short(letter).hide(true);
    let switches = (SWITCHES.chars()).map(|letter| option(letter).action(ArgAction::Count));
    let others = (WITH_VALUE.chars()).map(|letter| option(letter).action(ArgAction::Append));
    Command::new(files::SSH)
        .about("Run a shell command on a host of this softverbs cluster")
        .args(switches.chain(others))
        .arg(Arg::new("HOST").required(true))
        .arg(
            Arg::new("COMMAND")
                .num_args(1..)
                .trailing_var_arg(true)
                .value_parser(value_parser!(OsString)),
        )
}

/// Gives the exit status.
pub fn run() -> i32 {
    let matches = match grammar().try_get_matches() {
        Ok(matches) => matches,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { FAILED } else { 0 };
        }
    };
    let reply = connect(&matches).unwrap_or_else(|error| Err(error.to_string()));
    reply.unwrap_or_else(|why| {
        say(format_args!("ssh: {why}"));
        FAILED
    })
}

fn connect(matches: &ArgMatches) -> io::Result<Reply> {
    let destination: &String = matches.get_one("HOST").expect("it is required");
    let words = matches.get_many::<OsString>("COMMAND");
    let line = words.map(|words| words.cloned().collect::<Vec<_>>().join(" ".as_ref()));
    // The user's login shell will not do: a service account has none.
    let bash = Some("/bin/bash").filter(|bash| Path::new(bash).exists());
    let mut command = vec![bash.unwrap_or("/bin/sh").into()];
    command.extend(line.into_iter().flat_map(|line| ["-c".into(), line]));

    let is_ours = |name: &OsString| name.as_encoded_bytes().starts_with(b"SOFTVERBS_");
    let is_detached = matches.get_count("f") > 0;
    let run = Run {
        destination: destination.rsplit('@').next().unwrap_or_default().into(),
        command,
        directory: env::current_dir()?,
        variables: env::vars_os().filter(|(name, _)| is_ours(name)).collect(),
        needs_network: true,
        is_detached,
    };
    match is_detached || matches.get_count("n") > 0 {
        true => control::run(&files::control_socket(), run, File::open("/dev/null")?),
        false => control::run(&files::control_socket(), run, io::stdin()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host_and_command(line: &str) -> Result<String, clap::Error> {
        let matches = grammar().try_get_matches_from(line.split(' '))?;
        let words = ["HOST", "COMMAND"].map(|name| matches.get_raw(name).unwrap_or_default());
        let words: Vec<_> = words.into_iter().flatten().collect();
        Ok(words.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn options_come_before_or_after_the_host_and_end_at_the_command() {
        for line in [
            "ssh host2 ls -l -x",
            "ssh -x -o BatchMode=yes -oLogLevel=QUIET -p22 host2 ls -l -x",
            "ssh -2 -a -tt host2 -l me -- ls -l -x",
        ] {
            assert_eq!(host_and_command(line).unwrap(), "host2 ls -l -x", "{line}");
        }
        assert!(host_and_command("ssh -L 1:host1:1 host2").is_err());
    }
}
