//! `cargo xtask compat`: the client tests again, with far newer releases first on the `PATH`, and
//! the whole of the perftest matrix.
//!
//! The releases are installed once, under `target/compat`. Delete that to get the latest.

use std::path::{self, Path};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools::{self, cargo};
use crate::{conda, packages};

const CONDA_FORGE: [&str; 3] = ["rdma-core", "ucx", "openmpi"];
const MOONCAKE: &str = "mooncake-transfer-engine-non-cuda";

const TESTS: [&str; 3] = [
    // rdma-core has neither perftest nor qperf, and another user might not reach our directory.
    "--test clients -- --skip ::ib_ --skip ::qperf --skip ::user:: --skip ::two_hosts::",
    "--test middleware -- --include-ignored ucx mpi mooncake::",
    "--test perftest -- --include-ignored",
];

pub fn run() -> Result<()> {
    packages::install(packages::COMPAT)?;
    let root = path::absolute("target/compat")?;
    let (conda, wheel) = (root.join("conda"), root.join("wheel"));
    let (programs, mooncake) = (conda.join("bin"), wheel.join("mooncake"));

    let mut micromamba = conda::create(&conda, &CONDA_FORGE);
    let wanted = ["rping", "ucx_perftest", "mpirun"];
    provide(&programs, &wanted, &mut micromamba).context("this task needs micromamba")?;

    let mut pip = Command::new("pip3");
    pip.args(["install", "--no-deps", "--only-binary=:all:", "--target"]);
    pip.arg(&wheel).arg(MOONCAKE);
    provide(&mooncake, &["transfer_engine_bench"], &mut pip)?;

    let path = tools::path_with([programs, mooncake])?;
    for tests in TESTS {
        let mut command = cargo(&format!("test --locked --all-features {tests}"));
        tools::run(command.env("PATH", &path))?;
    }
    Ok(())
}

/// Installs the programs unless they are there. Without them the tests would take the system's.
fn provide(directory: &Path, programs: &[&str], install: &mut Command) -> Result<()> {
    let are_there = || programs.iter().all(|name| directory.join(name).exists());
    if !are_there() {
        tools::run(install)?;
    }
    ensure!(are_there(), "{directory:?} lacks one of {programs:?}");
    Ok(())
}
