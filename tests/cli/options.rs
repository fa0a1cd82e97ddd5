//! Options reach the command as variables, and bad ones stop it from starting.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::common::{Host, Run};

#[test]
fn each_option_sets_its_variable_and_overrides_it() {
    let host = Host::local();
    for (option, variable, value) in [
        ("--netdev", "SOFTVERBS_NETDEV", "lo"),
        ("--link-layer", "SOFTVERBS_LINK_LAYER", "infiniband"),
        ("--device-name", "SOFTVERBS_DEVICE_NAME", "mlx5_0"),
        ("--fabric", "SOFTVERBS_FABRIC", "job 7"),
        ("--log", "SOFTVERBS_LOG", "off"),
    ] {
        let mut run = host.softverbs();
        run.env(variable, "not/valid")
            .args(["run", option, value, "--", "printenv", variable]);
        assert_eq!(run.succeeds().stdout, format!("{value}\n"));
    }
}

#[test]
fn a_capture_stays_where_it_was_named_when_the_program_changes_directory() {
    let host = Host::local();
    let mut run = host.softverbs();
    run.args(["run", "--pcap", "job-%p.pcap", "printenv", "SOFTVERBS_PCAP"]);
    let expected = host.home().canonicalize().unwrap().join("job-%p.pcap\n");
    assert_eq!(run.succeeds().stdout, expected.to_str().unwrap());
}

#[test]
fn an_empty_variable_is_unset() {
    let host = Host::local();
    let variables = ["SOFTVERBS_NETDEV", "SOFTVERBS_LINK_LAYER", "SOFTVERBS_LOG"];
    host.run("true")
        .envs(variables.map(|name| (name, "")))
        .succeeds();
}

#[test]
fn a_bad_value_is_named_before_the_command_starts() {
    let host = Host::local();
    let cases: &[(&str, &str, &[u8], &str)] = &[
        (
            "--netdev",
            "SOFTVERBS_NETDEV",
            b"absent0",
            r#"cannot be used: there is no network interface "absent0""#,
        ),
        (
            "--link-layer",
            "SOFTVERBS_LINK_LAYER",
            b"iwarp",
            r#"is "iwarp": it must be ethernet or"#,
        ),
        (
            "--device-name",
            "SOFTVERBS_DEVICE_NAME",
            b"a/b",
            r#"is "a/b": it must be 1 to 63"#,
        ),
        (
            "--fabric",
            "SOFTVERBS_FABRIC",
            b"\xff",
            r#"is "\xFF": it must be UTF-8"#,
        ),
        (
            "--log",
            "SOFTVERBS_LOG",
            b"\x1b[2J",
            r#"is "\u{1b}[2J": it must be off"#,
        ),
    ];
    for &(option, variable, value, message) in cases {
        let value = OsStr::from_bytes(value);
        for action in [&["run", "--", "echo", "started"][..], &["env"]] {
            let (verb, rest) = (action[0], &action[1..]);
            let by_flag = host
                .softverbs()
                .args([verb, option])
                .arg(value)
                .args(rest)
                .finish();
            let by_variable = host.softverbs().env(variable, value).args(action).finish();
            for (name, outcome) in [(option, by_flag), (variable, by_variable)] {
                assert_eq!(
                    (outcome.status.code(), &*outcome.stdout),
                    (Some(2), ""),
                    "{outcome}"
                );
                let expected = format!("softverbs: {name} {message}");
                assert!(outcome.stderr.starts_with(&expected), "{outcome}");
            }
        }
    }
}

#[test]
fn a_mistyped_option_is_not_taken_for_the_command() {
    let outcome = Host::local()
        .softverbs()
        .args(["run", "--netdv", "lo", "true"])
        .finish();
    assert_eq!(outcome.status.code(), Some(2), "{outcome}");
    assert!(outcome.stderr.contains("--netdev"), "{outcome}");
}
