//! `cargo xtask dist`: the prebuilt files, in `target/dist`.

mod archives;
mod linkage;
mod notices;
pub mod trial;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::Value;

use self::archives::{Archives, Contents};
use crate::toolchain::{Arch, GLIBC, Toolchain};
use crate::{packages, tools};

#[derive(clap::Args)]
pub struct Options {
    /// Then install and run each of them, outside the checkout and as an ordinary user
    #[arg(long = "try")]
    tries: bool,
    /// Do not optimise: for work on the packaging itself
    #[arg(long)]
    debug: bool,
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(packages::DIST)?;
    let toolchain = Toolchain::install()?;
    let directory = tools::target_directory()?.join("dist");
    tools::empty_directory(&directory)?;

    let profile = if options.debug { "dev" } else { "release" };
    let native = build(&toolchain, Arch::X86_64, profile)?;
    let foreign = build(&toolchain, Arch::AARCH64, profile)?;
    let contents = Contents::gather(&native)?;
    let x86_64 = contents.pack(&native, Arch::X86_64, &directory)?;
    let aarch64 = contents.pack(&foreign, Arch::AARCH64, &directory)?;
    archives::write_checksums(&directory, [&x86_64, &aarch64])?;
    if options.tries {
        trial::prebuilt(&x86_64, &aarch64)?;
    }
    println!("\nThese need glibc {GLIBC} or newer:");
    for Archives { tarball, deb } in [x86_64, aarch64] {
        println!("  {}\n  {}", tarball.display(), deb.display());
    }
    Ok(())
}

/// Builds the command, and checks what it and the libraries inside it need of a system.
fn build(toolchain: &Toolchain, arch: Arch, profile: &str) -> Result<PathBuf> {
    let arguments = "build --locked --message-format json-render-diagnostics --profile";
    let mut cargo = toolchain.cargo(arguments, arch, toolchain.cc(arch));
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let flags = [
        format!("-Clinker={}", toolchain.cc(arch).display()),
        // Panic messages name source files, which should not tell where the builder keeps them.
        format!(
            "--remap-path-prefix={}=cargo",
            home.context("no home")?.display()
        ),
    ];
    cargo
        .arg(profile)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    let messages = tools::output(cargo.env("CARGO_PROFILE_RELEASE_STRIP", "true"))?;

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
