//! `cargo xtask registry`: the packaged crates and all their dependencies, as a local registry.
//!
//! The format is in the Cargo Book, under "Local Registry Sources" and "Index Format".

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::dist::trial::{self, Source};
use crate::tools::{self, cargo};

#[derive(clap::Args)]
pub struct Options {
    /// Then install in these ways, or in all, outside the checkout and as an ordinary user
    #[arg(long = "try", value_name = "WAY", num_args = 0.., default_missing_values = ["registry", "git", "pip"])]
    tries: Vec<Source>,
}

pub fn run(options: &Options) -> Result<()> {
    let registry = tools::target_directory()?.join("registry");
    write(&registry)?;
    if !options.tries.is_empty() {
        trial::from_source(&registry, &options.tries)?;
    }
    println!("\nTo install from it, add this to ~/.cargo/config.toml:\n");
    print!("{}", configuration(&registry));
    Ok(())
}

/// The Cargo configuration that makes `registry` replace crates.io.
pub fn configuration(registry: &Path) -> String {
    format!(
        "[source.crates-io]\nreplace-with = \"softverbs\"\n\n\
         [source.softverbs]\nlocal-registry = {}\n",
        json!(registry.to_string_lossy())
    )
}

/// Replaces the directory `registry` with a new registry.
fn write(registry: &Path) -> Result<()> {
    let package = "package --quiet --locked --workspace --no-verify --allow-dirty";
    tools::run(&mut cargo(package))?;
    let metadata = "metadata --locked --all-features --format-version 1";
    let metadata: Value = serde_json::from_str(&tools::output(&mut cargo(metadata))?)?;
    tools::empty_directory(registry)?;

    let mut index = BTreeMap::<PathBuf, String>::new();
    let packages = metadata["packages"].as_array().context("no packages")?;
    for package in packages.iter().filter(|it| it["publish"] != json!([])) {
        let file = crate_file(package)?;
        let name = file.file_name().context("no file name")?;
        fs::copy(&file, registry.join(name)).with_context(|| format!("cannot copy {file:?}"))?;
        let path = index_path(package["name"].as_str().context("no name")?);
        *index.entry(path).or_default() += &format!("{}\n", index_entry(package, &sha256(&file)?));
    }
    (index.into_iter()).try_for_each(|(path, lines)| tools::write(&registry.join(path), lines))
}

/// Where `cargo package` wrote the `.crate` file of a member, or Cargo downloaded that of a dependency.
fn crate_file(package: &Value) -> Result<PathBuf> {
    let field = |key: &str| package[key].as_str().unwrap_or_default();
    let name = format!("{}-{}.crate", field("name"), field("version"));
    if package["source"].is_null() {
        return Ok(tools::target_directory()?.join("package").join(name));
    }
    // registry/src/INDEX/NAME-VERSION/Cargo.toml was unpacked from registry/cache/INDEX.
    let unpacked = Path::new(field("manifest_path")).ancestors().nth(2);
    let (unpacked, index) = (unpacked.and_then(|it| it.parent().zip(it.file_name())))
        .with_context(|| format!("{name} is not from a registry"))?;
    Ok(unpacked.with_file_name("cache").join(index).join(name))
}

fn index_path(name: &str) -> PathBuf {
    let name = name.to_lowercase();
    let directory = match name.len() {
        length @ ..=2 => length.to_string(),
        3 => format!("3/{}", &name[..1]),
        _ => format!("{}/{}", &name[..2], &name[2..4]),
    };
    ["index", &directory, &name].iter().collect()
}

/// Translates a package of `cargo metadata` into its line of the index.
fn index_entry(package: &Value, checksum: &str) -> Value {
    let dependencies = package["dependencies"].as_array().into_iter().flatten();
    let dependencies = dependencies.map(|it| {
        json!({
            "name": it["rename"].as_str().or(it["name"].as_str()),
            "package": it["name"],
            "req": it["req"],
            "features": it["features"],
            "optional": it["optional"],
            "default_features": it["uses_default_features"],
            "target": it["target"],
            "kind": it["kind"].as_str().unwrap_or("normal"),
        })
    });
    json!({
        "v": 2,
        "name": package["name"],
        "vers": package["version"],
        "deps": Vec::from_iter(dependencies),
        "features": package["features"],
        "links": package["links"],
        "cksum": checksum,
        "yanked": false,
    })
}

fn sha256(file: &Path) -> Result<String> {
    let output = Command::new("sha256sum").arg(file).output()?;
    let digits = output.stdout.get(..64).context("sha256sum failed")?;
    Ok(str::from_utf8(digits)?.into())
}
