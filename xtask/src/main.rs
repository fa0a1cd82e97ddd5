//! The project's chores: `cargo xtask test`, `demo` and `bench`.

mod bench;
mod demo;
#[path = "../../tests/common/listening.rs"]
mod listening;
mod packages;
mod pair;
mod test;
mod tools;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install what the tests need, then run the format check, the linters and all tests
    Test,
    /// Build softverbs, and run stock RDMA programs on it
    Demo,
    /// Measure perftest on softverbs, beside UCX's shared memory and this machine's floors
    Bench(bench::Options),
}

fn main() -> ExitCode {
    let Err(error) = perform(Task::parse()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn perform(task: Task) -> anyhow::Result<()> {
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    match task {
        Task::Test => test::run(),
        Task::Demo => demo::run(),
        Task::Bench(options) => bench::run(&options),
    }
}
