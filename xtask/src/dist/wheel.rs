//! The Python wheel: the command and the package in `python/`. maturin makes it from
//! `pyproject.toml`, as it does for `pip install git+URL`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Build;
use super::archives::Contents;
use super::notices;
use crate::{conda, tools};

const MATURIN: &str = "maturin=1.12";
/// The platform tag for glibc 2.17. maturin checks that the executable meets it.
pub const MANYLINUX: &str = "manylinux2014";

pub fn write(build: &Build<'_>, contents: &Contents, directory: &Path) -> Result<PathBuf> {
    let prefix = tools::target_directory()?.join("maturin");
    conda::provide(&prefix, &[MATURIN])?;

    // `license-files` in pyproject.toml can name only files in the source tree.
    let mut builder = tempfile::Builder::new();
    let notices = (builder.prefix(notices::FILE).rand_bytes(0).tempfile_in("."))
        .with_context(|| format!("cannot create {}", notices::FILE))?;
    fs::copy(contents.notices(), &notices)?;

    let mut maturin = build.command(prefix.join("bin/maturin"))?;
    maturin.args(["build", "--profile", build.profile]);
    maturin.args(["--target", &build.arch.triple()]);
    maturin.args(["--compatibility", MANYLINUX, "--auditwheel", "check"]);
    tools::run(maturin.arg("--out").arg(directory))?;

    let ending = format!("_{}.whl", build.arch.name);
    let mut files = fs::read_dir(directory)?.flatten().map(|file| file.path());
    (files.find(|path| path.to_string_lossy().ends_with(&ending))).context("maturin made no wheel")
}
