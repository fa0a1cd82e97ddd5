//! The licences of the crates that are compiled into the prebuilt files.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::toolchain::Arch;
use crate::tools::{self, cargo};

pub const FILE: &str = "LICENSE-THIRD-PARTY";
const PREFACE: &str =
    "softverbs contains Rust's standard library (MIT OR Apache-2.0) and these crates.\n\n";

/// A list of the crates, and then each licence text once, under the crates that it comes with.
pub fn write() -> Result<String> {
    let mut tree = cargo("tree --locked --package softverbs --edges normal,no-proc-macro");
    tree.args(["--prefix", "none", "--no-dedupe", "--format", "{p}"]);
    tree.args(Arch::ALL.map(|arch| format!("--target={}", arch.triple())));
    let tree = tools::output(&mut tree)?;
    let linked: BTreeSet<&str> = tree.lines().collect();

    let mut metadata = cargo("metadata --locked --format-version 1");
    metadata.args(Arch::ALL.map(|arch| format!("--filter-platform={}", arch.triple())));
    let metadata: Value = serde_json::from_str(&tools::output(&mut metadata)?)?;

    let (mut notices, mut texts) = (String::from(PREFACE), BTreeMap::<_, Vec<_>>::new());
    for package in metadata["packages"].as_array().context("no packages")? {
        let field = |key: &str| package[key].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if linked.contains(name.as_str()) {
            writeln!(notices, "  {name}: {}", field("license"))?;
            for text in licence_texts(&Path::new(field("manifest_path")).with_file_name(""))? {
                texts.entry(text).or_default().push(name.clone());
            }
        }
    }
    for (text, names) in texts {
        write!(notices, "\n{:=<80}\n{}\n\n{text}\n", "", names.join("\n"))?;
    }
    Ok(notices)
}

fn licence_texts(directory: &Path) -> Result<BTreeSet<String>> {
    let mut texts = BTreeSet::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        let is_licence = ["LICEN", "COPY", "NOTICE"]
            .iter()
            .any(|start| name.starts_with(start));
        if is_licence && entry.path().is_file() {
            texts.insert(
                String::from_utf8_lossy(&fs::read(entry.path())?)
                    .trim_end()
                    .into(),
            );
        }
    }
    Ok(texts)
}
