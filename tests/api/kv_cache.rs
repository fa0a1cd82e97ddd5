//! The `kv_cache` example, under the checker: with many peers, shaken, and with faults.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::common::{Host, Process, Run};
use crate::examples::{ADDRESS, example};
use crate::rig::pattern;

const MAX_VALUE: usize = 1 << 20;

fn kv_cache(host: &Host, words: &[&str]) -> Command {
    example(host, "kv_cache", &[&[ADDRESS], words].concat())
}

fn serve(host: &Host, fault: &str) -> Process {
    let mut command = kv_cache(host, &["serve"]);
    let server = command.env("SOFTVERBS_FAULT", fault).start();
    server.wait_until_it_prints("listening");
    server
}

fn put(host: &Host, key: &str, value: &[u8]) -> Command {
    fs::write(host.home().join(key), value).unwrap();
    kv_cache(host, &["put", key, key])
}

fn get(host: &Host, key: &str) -> Command {
    kv_cache(host, &["get", key, &format!("{key}.copy")])
}

#[track_caller]
fn assert_got(host: &Host, key: &str, value: &[u8]) {
    assert!(fs::read(host.home().join(format!("{key}.copy"))).unwrap() == value);
}

#[track_caller]
fn stop(server: Process, values: usize) {
    server.signal(Signal::INT);
    let (outcome, farewell) = (server.succeeds(), format!("stopped with {values} values"));
    assert!(outcome.stdout.contains(&farewell), "{outcome}");
}

/// Clients store values at the same time, and then fetch them at the same time.
fn serves_many_peers(host: &Host) {
    let server = serve(host, "");
    let values = [1, 4097, 300_000, MAX_VALUE].map(|len| (len.to_string(), pattern(len)));
    let puts = (values.each_ref()).map(|(key, value)| put(host, key, value).start());
    let _ = puts.map(Process::succeeds);
    let gets = values.each_ref().map(|(key, _)| get(host, key).start());
    let _ = gets.map(Process::succeeds);
    for (key, value) in &values {
        assert_got(host, key, value);
    }
    stop(server, values.len());
}

#[test]
fn it_serves_many_peers() {
    serves_many_peers(&Host::local().checked());
}

#[test]
fn it_serves_many_peers_when_shaken() {
    serves_many_peers(&Host::local().checked().with("SOFTVERBS_SHAKE", 1));
}

#[test]
fn a_refusal_says_why_and_changes_nothing() {
    let host = Host::local();
    let server = serve(&host, "");
    put(&host, "key", b"old").succeeds();
    put(&host, "key", b"new").succeeds();
    for (mut client, reason) in [
        (put(&host, "key", &pattern(MAX_VALUE + 1)), "the limit is"),
        (get(&host, "other"), "no such key"),
    ] {
        let refused = client.finish();
        assert!(!refused.status.success() && refused.stderr.contains(reason));
    }
    get(&host, "key").succeeds();
    assert_got(&host, "key", b"new");
    stop(server, 1);
}

#[test]
fn a_client_connects_again_after_each_fault() {
    let (host, value) = (Host::local().checked(), pattern(100_000));
    let faults = "call=rdma_accept,nth=1;op=read,status=RETRY_EXC_ERR,nth=1;op=write,nth=1";
    let server = serve(&host, faults);
    let stored = put(&host, "key", &value).succeeds();
    let mut fetching = get(&host, "key");
    let fetched = (fetching.env("SOFTVERBS_FAULT", "cm=timeout,nth=1")).succeeds();
    for client in [stored, fetched] {
        assert_eq!(
            client.stderr.matches("connecting again").count(),
            2,
            "{client}"
        );
    }
    assert_got(&host, "key", &value);
    stop(server, 1);
}

#[test]
fn a_stop_waits_for_the_transfer_that_has_begun() {
    let host = Host::local();
    let server = serve(&host, "bandwidth=1MB/s");
    let client = put(&host, "key", &pattern(MAX_VALUE)).start();
    // The read is the server's first request, and the fault fires when that is posted.
    server.wait_until("it reads", || server.stderr().contains("has fired"));
    stop(server, 1);
    assert!(!client.succeeds().stderr.contains("connecting again"));
}

#[test]
fn a_client_outlasts_a_server_that_is_killed() {
    let host = Host::local();
    let server = serve(&host, "bandwidth=10kB/s");
    let client = put(&host, "key", &pattern(MAX_VALUE)).start();
    server.wait_until("it reads", || server.stderr().contains("has fired"));
    drop(server);
    let server = serve(&host, "");
    assert!(client.succeeds().stderr.contains("aborted"));
    get(&host, "key").succeeds();
    assert_got(&host, "key", &pattern(MAX_VALUE));
    stop(server, 1);
}
