//! `--fault` and `--seed`.

use std::fs;

use crate::common::{Host, Run};
use crate::{ends_with, softverbs};

fn variable(host: &Host, options: &str, name: &str) -> String {
    let words = format!("run {options} -- printenv {name}");
    softverbs(host, &words).succeeds().stdout
}

#[test]
fn flags_and_files_are_gathered_in_one_variable() {
    let host = Host::local().with("SOFTVERBS_FAULT", "overridden");
    let text =
        "\u{feff}# Ours\r\n\r\n op = write , nth=2  # the second\r\nport=down;port=up,after=1s";
    fs::write(host.home().join("faults"), text).unwrap();
    assert_eq!(
        variable(&host, "--fault fatal --fault @faults", "SOFTVERBS_FAULT"),
        "fatal;op=write,nth=2;port=down;port=up,after=1s\n"
    );
}

#[test]
fn a_fault_that_cannot_fire_stops_the_command_from_starting() {
    let host = Host::local();
    fs::write(host.home().join("bad"), "fatal\n\nop=wirte\n").unwrap();
    fs::write(host.home().join("empty"), "# none\n").unwrap();
    let many = "--fault op=recv ".repeat(9);
    for (options, cause) in [
        ("--fault call=ibv_reg", "--fault has \"call=ibv_reg\": call"),
        ("--fault drop --link shm", "never fire: the link is shm"),
        ("--fault drop --profile mlx4", "never fire: an InfiniBand"),
        ("--fault fatal,device=mlx5_0", "device must be softverbs0"),
        ("--fault port=up", "no fault takes it down"),
        ("--fault op=flush --profile mlx4", "the profile has no"),
        (&many, "at most 8"),
        ("--fault @bad", "line 3: \"op=wirte\""),
        ("--fault @empty", "has no fault in it"),
        ("--fault @/dev/zero", "has more than"),
        ("--fault @absent", "\"absent\": cannot read"),
        ("--seed -1", "-1"),
    ] {
        let words = format!("run {options} -- echo started");
        ends_with(softverbs(&host, &words).finish(), 2, cause);
    }
}

#[test]
fn a_seed_is_picked_and_printed_only_if_it_matters() {
    let host = Host::local();
    let words = "run --fault op=any,probability=1% -- printenv SOFTVERBS_SEED";
    let outcome = softverbs(&host, words).succeeds();
    let seed = outcome.stdout.trim();
    assert!(
        outcome.stderr.contains(&format!("--seed {seed} ")),
        "{outcome}"
    );
    let options = "--fault op=any,probability=1% --seed 5";
    assert_eq!(variable(&host, options, "SOFTVERBS_SEED"), "5\n");
    let certain = softverbs(&host, "run --fault op=any,nth=5 -- true").succeeds();
    assert_eq!(certain.stderr, "");
}

#[test]
fn every_call_that_can_be_named_has_a_conformance_case() {
    let cases = include_str!("../conformance/topics/fault_calls.c");
    let rows = include_str!("../../crates/model/src/injection/calls.rs").lines();
    let names: Vec<_> = rows
        .filter_map(|row| row.split("&[\"").nth(1)?.split('"').next())
        .collect();
    assert!(names.len() > 90);
    for name in names {
        let is_tried = [",", ")"].map(|end| cases.contains(&format!("({name}{end}")));
        assert!(
            is_tried != [false; 2] || cases.contains(&format!("call={name},")),
            "{name}"
        );
    }
}
