//! Whatever is mistyped, the word that was meant is suggested.

use crate::common::{Host, Run};

#[test]
fn a_mistyped_word_stops_the_command_with_a_suggestion() {
    let host = Host::local();
    for (line, suggestion) in [
        ("chekc true", "'check'"),
        ("run --profle mlx5 true", "'--profile'"),
        ("check --alow leak true", "'--allow'"),
        ("run --require trafic true", "did you mean traffic?"),
        ("run --link upd true", "did you mean udp?"),
        (
            "run --link-layer infinband true",
            "did you mean infiniband?",
        ),
        ("run --netdev loo true", "did you mean lo?"),
        ("run --profile mxl5 true", "did you mean mlx5?"),
        ("profile show mthca-memfre", "did you mean mthca-memfree?"),
        ("run --fault dorp=5% true", "did you mean drop?"),
        ("check --allow leek true", "did you mean leak?"),
        ("explain stale", "did you mean stale-registration?"),
        ("explain Lost_Wakup", "did you mean lost-wakeup?"),
    ] {
        let outcome = host.softverbs().args(line.split(' ')).finish();
        assert_eq!(outcome.status.code(), Some(2), "{outcome}");
        assert!(outcome.stderr.contains(suggestion), "{outcome}");
    }
}

#[test]
fn a_variable_that_means_nothing_is_named() {
    let host = Host::local();
    for (name, hint) in [
        ("SOFTVERBS_FAULTS", "; did you mean SOFTVERBS_FAULT?"),
        ("SOFTVERBS_CHEKC", "; did you mean SOFTVERBS_CHECK?"),
        ("softverbs_log", "; did you mean SOFTVERBS_LOG?"),
        ("SOFTVERBS_VERSION", ""),
        ("SOFTVERBS_\x1b[2J", ""),
    ] {
        let expected = format!("softverbs: the variable {name:?} is ignored{hint}\n");
        assert_eq!(host.run("true").env(name, "1").succeeds().stderr, expected);
    }
}

#[test]
fn the_variables_of_an_outer_run_are_all_known() {
    let host = Host::local();
    let mut outer = host.softverbs();
    outer.args([
        "check",
        "--require",
        "traffic",
        crate::common::SOFTVERBS,
        "env",
    ]);
    let outcome = outer.finish();
    assert!(outcome.stdout.contains("LD_PRELOAD"), "{outcome}");
    assert!(!outcome.stderr.contains("is ignored"), "{outcome}");
}
