//! `cargo xtask dist`: the prebuilt files, in `target/dist`.

mod archives;
mod linkage;
mod notices;
pub mod trial;
mod wheel;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::Value;

use self::archives::Contents;
use crate::toolchain::{Arch, GLIBC, Toolchain};
use crate::{conda, packages, tools};

#[derive(clap::Args)]
pub struct Options {
    /// Then install and run each of them, outside the checkout and as an ordinary user
    #[arg(long = "try")]
    tries: bool,
    /// Do not optimise: for work on the packaging itself
    #[arg(long)]
    debug: bool,
    /// Build only for x86-64
    #[arg(long)]
    native: bool,
}

/// The prebuilt files of one architecture.
pub struct Files {
    tarball: PathBuf,
    deb: PathBuf,
    wheel: PathBuf,
}

impl Files {
    fn paths(&self) -> [&Path; 3] {
        [&self.tarball, &self.deb, &self.wheel]
    }
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(packages::DIST)?;
    lint_workflows()?;
    let toolchain = Toolchain::install()?;
    let directory = tools::target_directory()?.join("dist");
    tools::empty_directory(&directory)?;

    let time = tools::output(Command::new("git").args(["log", "-1", "--format=%ct"]))?;
    let time = time.trim();
    let build = |arch| Build {
        time,
        toolchain: &toolchain,
        arch,
        profile: if options.debug { "dev" } else { "optimized" },
    };
    let contents = Contents::gather(&build(Arch::X86_64).executable()?, time)?;
    let x86_64 = build(Arch::X86_64).pack(&contents, &directory)?;
    let aarch64 = (!options.native).then(|| build(Arch::AARCH64).pack(&contents, &directory));
    let aarch64 = aarch64.transpose()?;
    let all = [&x86_64].into_iter().chain(&aarch64);
    let paths = Vec::from_iter(all.flat_map(Files::paths));
    archives::write_checksums(&directory, &paths)?;
    if options.tries {
        trial::prebuilt(&x86_64, aarch64.as_ref())?;
    }
    println!("\nThese need glibc {GLIBC} or newer:");
    for path in paths {
        println!("  {}", path.display());
    }
    Ok(())
}

fn lint_workflows() -> Result<()> {
    let prefix = tools::target_directory()?.join("actionlint");
    conda::provide(&prefix, &["actionlint=1.7"])?;
    tools::run(&mut Command::new(prefix.join("bin/actionlint")))
}

/// A build of the command for one architecture.
struct Build<'a> {
    toolchain: &'a Toolchain,
    arch: Arch,
    profile: &'static str,
    /// The time of the last commit, which every file gets, so that a build can be repeated.
    time: &'a str,
}

impl Build<'_> {
    fn pack(&self, contents: &Contents, directory: &Path) -> Result<Files> {
        let executable = self.executable()?;
        Ok(Files {
            tarball: contents.tarball(&executable, self.arch, directory)?,
            deb: contents.deb(&executable, self.arch, directory)?,
            wheel: wheel::write(self, contents, directory)?,
        })
    }

    /// Cargo, or a program that runs it. All get the same settings, so that they share one build.
    fn command(&self, program: PathBuf) -> Result<Command> {
        let cc = self.toolchain.cc(self.arch);
        let home = env::var_os("CARGO_HOME").map(PathBuf::from);
        let home = home.or_else(|| Some(env::home_dir()?.join(".cargo")));
        let flags = [
            format!("-Clinker={}", cc.display()),
            // Panic messages name source files, which should not tell where the builder keeps them.
            format!(
                "--remap-path-prefix={}=cargo",
                home.context("no home")?.display()
            ),
        ];
        let mut command = self.toolchain.command(program, self.arch, cc);
        command.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        command.env("CARGO_PROFILE_OPTIMIZED_STRIP", "true");
        command.env("SOURCE_DATE_EPOCH", self.time);
        Ok(command)
    }

    /// Builds the command, and checks what it and the libraries inside it need of a system.
    fn executable(&self) -> Result<PathBuf> {
        let mut cargo = self.command(self.toolchain.program("cargo"))?;
        cargo.args("build --locked --message-format json-render-diagnostics".split(' '));
        let messages = tools::output(cargo.args(["--profile", self.profile]))?;

        let messages = Vec::from_iter(messages.lines().flat_map(serde_json::from_str::<Value>));
        let path = |key: &str, package: &str| {
            let is_about = |id: &str| id.starts_with("path+") && id.contains(package);
            (messages.iter())
                .filter(|message| message["package_id"].as_str().is_some_and(is_about))
                .find_map(|message| message[key].as_str().map(Path::new))
                .with_context(|| format!("Cargo named no {key} for {package}"))
        };
        let executable = path("executable", "softverbs")?;
        linkage::check(executable)?;
        for file in fs::read_dir(path("out_dir", "#softverbs-libraries@")?)? {
            let file = file?;
            if file.file_name().to_string_lossy().contains(".so") {
                linkage::check(&file.path())?;
            }
        }
        Ok(executable.into())
    }
}
