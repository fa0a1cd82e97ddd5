//! `cargo xtask test`: all that must pass before a change is merged.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::packages;
use crate::tools::{self, cargo};

pub fn run() -> Result<()> {
    packages::install(packages::TEST)?;
    tools::run(Command::new("shellcheck").args(shell_scripts(Path::new("."))?))?;
    for arguments in [
        "fmt --all --check",
        "clippy --locked --workspace --all-targets --all-features -- --deny warnings",
        // The crate as the nested build compiles it.
        "clippy --locked --lib --no-default-features -- --deny warnings --cfg shared_object",
        "test --locked --workspace --all-features --no-fail-fast",
    ] {
        tools::run(&mut cargo(arguments))?;
    }
    Ok(())
}

fn shell_scripts(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut scripts = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type()?);
        if kind.is_dir() && !path.ends_with("target") && !path.ends_with(".git") {
            scripts.extend(shell_scripts(&path)?);
        } else if kind.is_file() {
            let text = fs::read_to_string(&path).unwrap_or_default();
            let first = text.lines().next().unwrap_or_default();
            let named = path.extension().is_some_and(|extension| extension == "sh");
            if named || first.starts_with("#!") && first.ends_with("sh") {
                scripts.push(path);
            }
        }
    }
    Ok(scripts)
}
