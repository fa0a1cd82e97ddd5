//! The shared object stands in for libibverbs and librdmacm: their symbols, and the functions that
//! need no device.

mod common;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use common::{Host, Run, compile};

/// A library's exports, each as `name` or `name@@VERSION`.
///
/// Left out are the versions that only programs from before libibverbs 1.1 (2007) bind to, which
/// have other layouts: `name@IBVERBS_1.0`, and `ibv_register_driver@IBVERBS_1.1`.
fn exports(library: impl AsRef<Path>) -> BTreeSet<String> {
    let mut readelf = Command::new("readelf");
    let table = readelf
        .args(["--wide", "--dyn-syms"])
        .arg(library.as_ref())
        .succeeds()
        .stdout;
    let rows = table
        .lines()
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter_map(|row| match row[..] {
        [_, _, _, _, "GLOBAL" | "WEAK", .., section, name] if section.parse::<u32>().is_ok() => {
            Some(name.to_owned())
        }
        _ => None,
    })
    .filter(|name| name.contains("@@") || !name.contains('@'))
    .collect()
}

fn system_library(name: &str) -> String {
    let path = Command::new("cc")
        .arg(format!("-print-file-name={name}"))
        .succeeds()
        .stdout;
    path.trim_end().to_owned()
}

#[test]
fn every_symbol_of_the_version_script_is_exported() {
    let ours = exports(common::shared_object());
    let script = include_str!("../crates/libraries/c/exports.map");
    let mut listed = BTreeSet::new();
    for node in script.split("\n\n") {
        if let Some((version, body)) = node.split_once(" {\nglobal:") {
            let names = body
                .lines()
                .skip(1)
                .map_while(|line| line.strip_prefix("    "));
            listed.extend(names.map(|name| format!("{}@@{version}", name.trim_end_matches(';'))));
        }
    }
    let versioned: BTreeSet<_> = ours.into_iter().filter(|name| name.contains('@')).collect();
    let differences: Vec<_> = listed.symmetric_difference(&versioned).collect();
    assert!(differences.is_empty(), "{differences:?}");
}

#[test]
fn unversioned_exports_are_libc_hooks_for_providers_or_our_own() {
    let libc = exports(system_library("libc.so.6"));
    let libc: BTreeSet<_> = libc
        .iter()
        .filter_map(|name| name.split('@').next())
        .collect();
    let private = [
        "ibv_",
        "verbs_",
        "_verbs_",
        "__verbs_",
        "__ioctl_",
        "execute_ioctl",
    ];
    let mut strays = exports(common::shared_object());
    strays.retain(|name| !name.contains('@') && !libc.contains(&**name));
    strays.retain(|name| !private.iter().any(|prefix| name.starts_with(prefix)));
    strays.retain(|name| !name.contains("san_default_")); // Sanitizers ask for these.
    strays.retain(|name| !name.contains("xstat")); // Newer libcs have no default version of these.
    let own = [
        "fault_arm",
        "fault_clear",
        "fault_fired",
        "flush_findings",
        "reg_fresh_mr",
    ];
    let own = own.map(|name| format!("softverbs_{name}"));
    assert_eq!(strays, own.into());
}

#[test]
fn what_the_device_lacks_is_refused() {
    let program = compile("abi-refusals", &["tests/abi/refusals.c"]);
    Host::local().run(program).succeeds();
}

#[cfg(feature = "system-tests")]
mod against_the_system {
    use super::*;

    #[test]
    fn every_symbol_is_there_under_its_version() {
        let ours = exports(common::shared_object());
        let mut missing = Vec::new();
        for library in ["libibverbs.so", "librdmacm.so"] {
            let theirs = exports(system_library(library));
            assert!(theirs.len() > 50, "{library}: {theirs:?}");
            // A private symbol has no version here.
            let wanted = theirs
                .iter()
                .filter_map(|name| name.split("@@IBVERBS_PRIVATE").next());
            missing.extend(
                wanted
                    .filter(|name| !ours.contains(*name))
                    .map(str::to_owned),
            );
        }
        assert!(missing.is_empty(), "{missing:?}");
    }

    #[test]
    fn the_helpers_give_the_same_answers() {
        let (host, program) = (
            Host::local(),
            compile("abi-helpers", &["tests/abi/helpers.c"]),
        );
        let [theirs, ours] =
            [host.command(&program), host.run(&program)].map(|mut run| run.succeeds());
        assert_ne!(ours.stderr, theirs.stderr, "both runs loaded one library");
        assert_eq!(ours.stdout, theirs.stdout);
    }

    #[test]
    fn vendor_libraries_load_in_silence() {
        let host = Host::local();
        let script = r#"LD_BIND_NOW=1 LD_PRELOAD="$LD_PRELOAD:libmlx5.so.1:libefa.so.1" cat /proc/self/maps"#;
        let outcome = host.run("sh").args(["-c", script]).succeeds();
        assert!(
            outcome.stdout.contains("libmlx5") && outcome.stdout.contains("libefa"),
            "{outcome}"
        );
        assert_eq!(outcome.stderr, "");
    }
}
