//! What the prebuilt files are built with: the oldest Rust that the crate allows, and C compilers
//! for the oldest glibc that Rust allows. All come from conda-forge, and run on x86-64.

use std::env::consts::ARCH;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{conda, tools};

pub const GLIBC: &str = "2.17";
pub const RUST: &str = env!("CARGO_PKG_RUST_VERSION");

/// An architecture, by the names that Rust, Debian and conda-forge have for it.
#[derive(Clone, Copy)]
pub struct Arch {
    pub name: &'static str,
    pub debian: &'static str,
    conda: &'static str,
}

impl Arch {
    pub const X86_64: Self = Self {
        name: "x86_64",
        debian: "amd64",
        conda: "linux-64",
    };
    pub const AARCH64: Self = Self {
        name: "aarch64",
        debian: "arm64",
        conda: "linux-aarch64",
    };
    pub const ALL: [Self; 2] = [Self::X86_64, Self::AARCH64];

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.name)
    }

    /// The variable for one of Cargo's settings of this target.
    pub fn setting(self, key: &str) -> String {
        format!("CARGO_TARGET_{}_{key}", self.triple().to_uppercase()).replace('-', "_")
    }

    /// The conda-forge package that has its [`GLIBC`].
    pub fn sysroot_package(self) -> String {
        format!("sysroot_{}={GLIBC}", self.conda)
    }

    /// Where that package is installed under `prefix`.
    pub fn sysroot(self, prefix: &Path) -> PathBuf {
        prefix.join(format!("{}-conda-linux-gnu/sysroot", self.name))
    }
}

pub struct Toolchain(PathBuf);

impl Toolchain {
    pub fn install() -> Result<Self> {
        ensure!(ARCH == Arch::X86_64.name, "this task runs only on x86-64");
        let prefix = tools::target_directory()?.join("toolchain");
        let mut packages = vec![format!("rust={RUST}")];
        for arch in Arch::ALL {
            packages.extend([
                format!("rust-std-{}={RUST}", arch.triple()),
                format!("gcc_impl_{}=15", arch.conda),
                arch.sysroot_package(),
            ]);
        }
        conda::provide(&prefix, &packages)?;

        // The only effect of these spec files is to give each program this directory as its RPATH.
        for target in fs::read_dir(prefix.join("lib/gcc"))? {
            for version in fs::read_dir(target?.path())? {
                let specs = version?.path().join("specs");
                if specs.exists() {
                    fs::remove_file(specs)?;
                }
            }
        }
        Ok(Self(prefix))
    }

    /// The C compiler that builds against [`GLIBC`].
    pub fn cc(&self, arch: Arch) -> PathBuf {
        self.0
            .join(format!("bin/{}-conda-linux-gnu-gcc", arch.name))
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.0.join("bin").join(name)
    }

    /// Cargo, with these space-separated arguments, building for `arch` with the C compiler `cc`.
    pub fn cargo(&self, arguments: &str, arch: Arch, cc: impl AsRef<OsStr>) -> Command {
        let mut cargo = self.command(self.program("cargo"), arch, cc);
        cargo.args(arguments.split(' '));
        cargo
    }

    /// A program whose environment makes Cargo build for `arch` with the C compiler `cc`.
    pub fn command(&self, program: PathBuf, arch: Arch, cc: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for name in ["cargo", "rustc", "rustdoc"] {
            command.env(name.to_uppercase(), self.program(name));
        }
        command.env("CARGO_TARGET_DIR", self.0.with_file_name("cross"));
        command.env("CARGO_BUILD_TARGET", arch.triple());
        command.env("CC", cc);
        command
    }
}
