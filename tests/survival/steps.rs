//! The cases of `steps.c` and `stepped_target.c`.

use crate::common::{Host, Run};

#[track_caller]
fn passes(topic: &str, case: &str) {
    let program = crate::cases(topic, topic, &["tests/conformance/harness/streams.c"]);
    let host = Host::local();
    let mut command = host.run(program);
    command.arg(format!("{topic}::{case}::processes"));
    let outcome = command.succeeds();
    assert_eq!(outcome.stderr, "");
    print!("{}", outcome.stdout);
}

#[test]
fn the_owner_repairs() {
    passes("steps", "the_owner_repairs");
}

#[test]
fn another_sender_repairs() {
    passes("steps", "another_sender_repairs");
}

#[test]
fn the_sender_that_repairs_is_killed_too() {
    passes("steps", "the_sender_that_repairs_is_killed_too");
}

#[test]
fn a_stopped_sender_is_overtaken_and_goes_on() {
    passes("steps", "a_stopped_sender_is_overtaken_and_goes_on");
}

#[test]
fn a_stopped_sender_is_overtaken_while_the_owner_is_stopped() {
    passes(
        "steps",
        "a_stopped_sender_is_overtaken_while_the_owner_is_stopped",
    );
}

#[test]
fn a_stopped_sender_is_dropped_and_does_no_harm() {
    passes("steps", "a_stopped_sender_is_dropped_and_does_no_harm");
}

#[test]
fn a_target_is_stopped_while_it_lands_a_short_send() {
    passes("stepped_target", "a_short_send");
}

#[test]
fn a_target_is_stopped_while_it_lands_a_longer_send() {
    passes("stepped_target", "a_longer_send");
}

#[test]
fn a_target_is_stopped_while_it_lands_a_write() {
    passes("stepped_target", "a_write");
}

#[test]
fn a_target_is_stopped_while_it_lands_a_write_with_immediate_data() {
    passes("stepped_target", "a_write_with_immediate_data");
}
