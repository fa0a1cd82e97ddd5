//! `cargo xtask aarch64`: tests, built for aarch64 and run under qemu-user or on an emulated machine.

use std::fs;
use std::path::{self, PathBuf};

use anyhow::Result;

use crate::toolchain::{Arch, Toolchain};
use crate::{packages, tools};

/// Runs an aarch64 program, and those that it starts.
pub const EMULATE: &str = "xtask/src/aarch64/emulate.sh";

/// Runs an aarch64 program on Debian's arm64 kernel.
const BOOT: &str = "xtask/src/aarch64/boot.sh";

/// apt's pattern for the packages that the kernel's metapackage stands for.
const KERNEL: &str = "?reverse-depends(?exact-name(linux-image-arm64))";

/// The tests' C programs need a newer glibc than the prebuilt files do.
const CC: &str = "aarch64-linux-gnu-gcc";

/// These tests need `process_vm_writev`, `madvise` or packet steering, which qemu-user does not forward.
const NEED_A_KERNEL: [&str; 6] = [
    "a_process_without_the_guard_page_is_not_written",
    "every_way_writes_the_same_bytes",
    "each_way_of_asking_finds_a_protected_page",
    "small_and_large_ranges_get_the_same_verdicts",
    "a_member_is_served_while_all_others_stop_or_leave",
    "management_datagrams_and_single_qps_find_their_claimant",
];

#[derive(clap::Args)]
pub struct Options {
    /// Optimise, and run on a real kernel in an emulated machine: --kernel --test conformance
    #[arg(long)]
    kernel: bool,
    /// For `cargo test`, to run other tests than the unit tests: --test conformance founding
    #[arg(allow_hyphen_values = true, default_value = "--lib")]
    tests: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(packages::AARCH64)?;
    let (toolchain, arch) = (Toolchain::install()?, Arch::AARCH64);
    let mut cargo = toolchain.cargo("test --locked --workspace --no-fail-fast", arch, CC);
    cargo.env(arch.setting("LINKER"), CC);
    if options.kernel {
        packages::install(packages::AARCH64_MACHINE)?;
        let runner = serde_json::to_string(&[path::absolute(BOOT)?, guest()?])?;
        let runner = format!("target.{}.runner = {runner}", arch.triple());
        cargo.args(["--profile", "optimized", "--config", &runner]);
        cargo.args(&options.tests);
    } else {
        cargo.env(arch.setting("RUNNER"), path::absolute(EMULATE)?);
        cargo.args(&options.tests).arg("--");
        cargo.args(NEED_A_KERNEL.iter().flat_map(|test| ["--skip", test]));
    }
    tools::run(&mut cargo)
}

/// The directory with the kernel and busybox. They are fetched once.
fn guest() -> Result<PathBuf> {
    let target = tools::target_directory()?;
    let guest = target.join("aarch64-guest");
    if !guest.exists() {
        let new = tempfile::tempdir_in(target)?;
        let wanted = [KERNEL, "busybox-static"];
        packages::unpack_foreign(&wanted, Arch::AARCH64.debian, new.path())?;
        fs::rename(new.keep(), &guest)?;
    }
    Ok(guest)
}
