//! Runs tools in the foreground.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Cargo, with these space-separated arguments.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(arguments.split(' '));
    cargo
}

/// Builds the optimised `softverbs`, and returns its path.
pub fn build_release() -> Result<PathBuf> {
    run(&mut cargo("build --release"))?;
    let xtask = env::current_exe()?;
    let target = xtask.ancestors().nth(2).context("no target directory")?;
    Ok(target.join("release/softverbs"))
}

/// Shows the command, runs it, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    let line = command_line(command);
    eprintln!("$ {line}");
    let status = (command.status()).with_context(|| format!("cannot run `{line}`"))?;
    ensure!(status.success(), "`{line}` ended with {status}");
    Ok(())
}

/// The command as one would type it, with the program on the `PATH`.
pub fn command_line(command: &Command) -> String {
    let program = PathBuf::from(command.get_program());
    let words = program.file_name().into_iter().chain(command.get_args());
    let line = words.collect::<Vec<_>>().join(" ".as_ref());
    line.display().to_string()
}
