//! The project's development tasks. `cargo xtask` lists them.

mod aarch64;
mod bench;
mod compat;
mod conda;
mod demo;
mod dist;
mod interop;
mod packages;
mod pair;
mod python;
mod registry;
mod soak;
mod test;
mod toolchain;
mod tools;

// These are symbolic links to the test harness in `tests/common`, which `cargo package` follows.
#[allow(dead_code, reason = "the tests use more of it")]
mod listening;
#[allow(dead_code, reason = "the tests use more of it")]
mod namespace;
#[allow(dead_code, reason = "the tests use more of it")]
mod process;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install what the tests need, then run the format check, the linters and all tests
    Test,
    /// Run the client tests on conda-forge's rdma-core, UCX and Open MPI, and on Mooncake
    Compat,
    /// Build softverbs, and run stock RDMA programs on it
    Demo,
    /// Measure perftest on softverbs, beside UCX and this machine's lower bounds
    Bench(bench::Options),
    /// One end of the benchmark's UDP ping-pong
    #[command(hide = true)]
    UdpPingPong(bench::udp::Options),
    /// Kill, stop and fork many processes at work, and check that the others are unharmed
    Soak(soak::Options),
    /// Run stock programs between softverbs and the kernel's Soft-RoCE, in a virtual machine
    Interop {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Build a wheel, a tarball and a .deb for x86-64 and for aarch64, against an old glibc
    Dist(dist::Options),
    /// Package the crates, and put them in a local registry with their dependencies
    Registry(registry::Options),
    /// Build for aarch64 with the oldest Rust, and run tests under qemu
    Aarch64(aarch64::Options),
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
        Task::Compat => compat::run(),
        Task::Demo => demo::run(),
        Task::Bench(options) => bench::run(&options),
        Task::UdpPingPong(options) => bench::udp::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Interop { filter } => interop::run(filter),
        Task::Dist(options) => dist::run(&options),
        Task::Registry(options) => registry::run(&options),
        Task::Aarch64(options) => aarch64::run(&options),
    }
}
