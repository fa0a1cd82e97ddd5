//! Programs from conda-forge, each set in a directory of its own.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools;

/// Installs these packages in `prefix`, unless an earlier call has.
pub fn provide(prefix: &Path, packages: &[impl AsRef<str>]) -> Result<()> {
    let packages: Vec<&str> = packages.iter().map(AsRef::as_ref).collect();
    let (stamp, wanted) = (prefix.join("packages.txt"), packages.join("\n"));
    if fs::read_to_string(&stamp).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    if prefix.exists() {
        fs::remove_dir_all(prefix)?;
    }
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--quiet", "--override-channels"]);
    micromamba.args(["--channel", "conda-forge", "--prefix"]);
    tools::run(micromamba.arg(prefix).args(&packages))
        .context("cannot install from conda-forge, which takes micromamba")?;
    Ok(fs::write(stamp, wanted)?)
}
