//! The cases of `steps.c`.

use crate::common::{Host, Run};

#[track_caller]
fn passes(case: &str) {
    let (host, program) = (Host::local(), crate::cases("steps", "steps", &[]));
    let mut command = host.run(program);
    let outcome = command.arg(format!("steps::{case}::processes")).succeeds();
    assert_eq!(outcome.stderr, "");
    print!("{}", outcome.stdout);
}

#[test]
fn the_owner_repairs() {
    passes("the_owner_repairs");
}

#[test]
fn another_sender_repairs() {
    passes("another_sender_repairs");
}

#[test]
fn the_sender_that_repairs_is_killed_too() {
    passes("the_sender_that_repairs_is_killed_too");
}
