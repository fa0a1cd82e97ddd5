//! Runs tools in the foreground.

use std::ffi::OsString;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Cargo, with these space-separated arguments.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(arguments.split(' '));
    cargo
}

/// The C compiler.
pub fn cc() -> Command {
    Command::new(env::var_os("CC").unwrap_or("cc".into()))
}

/// Builds `softverbs` as `cargo install` does, and returns its path.
pub fn build_release() -> Result<PathBuf> {
    run(&mut cargo("build --release"))?;
    Ok(target_directory()?.join("release/softverbs"))
}

/// Cargo's target directory.
pub fn target_directory() -> Result<PathBuf> {
    let xtask = env::current_exe()?;
    let target = xtask.ancestors().nth(2).context("no target directory")?;
    Ok(target.into())
}

/// Creates a directory, deleting whatever was there.
pub fn empty_directory(path: &Path) -> Result<()> {
    if path.exists() {
        fs::remove_dir_all(path)?;
    }
    Ok(fs::create_dir_all(path)?)
}

/// Writes a file, creating its directory if necessary.
pub fn write(path: &Path, text: String) -> Result<()> {
    fs::create_dir_all(path.parent().context("no directory")?)?;
    Ok(fs::write(path, text)?)
}

/// The `PATH`, with these directories first.
pub fn path_with(first: impl IntoIterator<Item = PathBuf>) -> Result<OsString> {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let all = first.into_iter().chain(env::split_paths(&inherited));
    Ok(env::join_paths(all)?)
}

/// Shows the command, runs it, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    let line = command_line(command);
    eprintln!("$ {line}");
    let status = (command.status()).with_context(|| format!("cannot run `{line}`"))?;
    ensure!(status.success(), "`{line}` ended with {status}");
    Ok(())
}

/// Like [`run`], but returns what the command wrote to stdout.
pub fn output(command: &mut Command) -> Result<String> {
    let mut file = tempfile::tempfile()?;
    run(command.stdout(file.try_clone()?))?;
    file.rewind()?;
    Ok(io::read_to_string(file)?)
}

/// The command as one would type it, with the program on the `PATH`.
pub fn command_line(command: &Command) -> String {
    let program = PathBuf::from(command.get_program());
    let words = program.file_name().into_iter().chain(command.get_args());
    let line = words.collect::<Vec<_>>().join(" ".as_ref());
    line.display().to_string()
}
