//! `cargo xtask soak`: the soak test of `tests/survival`, for longer than the test suite runs it.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;

use crate::packages;
use crate::tools::{self, cargo};

#[derive(clap::Args)]
pub struct Options {
    /// End after this many kills
    #[arg(long, default_value_t = 10_000)]
    kills: u32,
    /// End after this long, if that comes first
    #[arg(long, default_value_t = 900)]
    seconds: u32,
    /// How many processes work at a time; from 5 on, some use only UDP
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(2..=64))]
    workers: u32,
    /// Fixes each process's choices, but not the schedule [default: a new one]
    #[arg(long)]
    seed: Option<u64>,
    /// The Cargo profile; dev checks for overflows too
    #[arg(long, default_value = "release")]
    profile: String,
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(packages::TEST)?;
    let Options {
        kills,
        seconds,
        workers,
        ..
    } = options;
    let seed = (options.seed).unwrap_or_else(|| RandomState::new().hash_one(0) % 1_000_000);
    eprintln!("Soaking with --seed {seed}");
    rustix::process::nice(10)?;
    let mut test = cargo("test --locked --features system-tests --test survival --profile");
    test.args([&options.profile, "--", "--nocapture", "soak::"]);
    tools::run(test.env("SOAK", format!("{seed} {workers} {kills} {seconds}")))
}
