//! What a process's peers learn when it is killed.

use crate::command;
use crate::common::{Host, Run, compile};

fn last_message(way: &str) {
    let program = compile("last-message", &["tests/wire/last_message.c"]);
    let line = format!("{} {way}", program.display());
    let host = Host::isolated();
    command(&host, "--link udp", &line).succeeds();
}

#[test]
fn the_last_message_of_a_ping_pong_is_acknowledged() {
    last_message("polls");
}

#[test]
fn a_message_that_woke_its_receiver_is_acknowledged() {
    last_message("sleeps");
}
