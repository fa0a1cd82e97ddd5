//! `cargo xtask interop`: softverbs against the kernel's Soft-RoCE.

use std::process::Command;

use anyhow::Result;

use crate::packages;
use crate::tools::{self, cargo};

pub fn run(filter: Option<String>) -> Result<()> {
    packages::install(packages::INTEROP)?;
    // The tests boot the guest in a namespace, from which no download can be made.
    tools::run(Command::new("tests/interop/rxe-vm").arg("--fetch"))?;
    tools::run(cargo("test --locked --features system-tests --test interop --").args(filter))
}
