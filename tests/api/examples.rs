//! The examples, each in processes of its own, with the built-in device.

use std::process::Command;

use crate::common::{Host, Process, Run, example_path, listens_on_cm};

pub const ADDRESS: &str = "127.0.0.1:7471";

pub fn example(host: &Host, name: &str, arguments: &[&str]) -> Command {
    let path = example_path(name);
    // A machine that has an adapter would otherwise use it.
    let has_adapter = softverbs::Device::list().is_ok_and(|names| !names.is_empty());
    let mut command = if has_adapter {
        host.run(path)
    } else {
        host.command(path)
    };
    command.args(arguments);
    command
}

fn serve(host: &Host, name: &str, arguments: &[&str]) -> Process {
    let server = example(host, name, arguments).start();
    server.wait_until("it listens", || listens_on_cm(server.id()));
    server
}

#[test]
fn ping_pong() {
    let host = Host::local();
    let server = serve(&host, "ping_pong", &["server", ADDRESS, "200"]);
    let client = example(&host, "ping_pong", &["client", ADDRESS, "200"]).succeeds();
    assert!(
        client.stdout.contains("µs each way, on softverbs0"),
        "{}",
        client.stdout
    );
    server.succeeds();
}

#[test]
#[cfg(feature = "tokio")]
fn read_bandwidth() {
    let host = Host::local();
    let server = serve(&host, "read_bandwidth", &["server", ADDRESS]);
    let client = example(&host, "read_bandwidth", &["client", ADDRESS, "20"]).succeeds();
    assert!(client.stdout.contains("µs each read"), "{client}");
    assert_eq!(server.succeeds().stdout, "the connection has ended\n");
}

#[test]
#[cfg(feature = "tokio")]
fn async_echo() {
    let host = Host::local();
    let server = serve(&host, "async_echo", &["server", ADDRESS]);
    let clients = [(); 2].map(|()| example(&host, "async_echo", &["client", ADDRESS]).start());
    let _ = clients.map(Process::succeeds);
    server.wait_until_it_prints("has left after 100 messages");
}

/// The client's last send is still on its way when `main` returns.
#[test]
#[cfg(feature = "tokio")]
fn a_process_that_exits_first_finishes_the_connections_that_it_dropped() {
    let host = Host::local();
    let server = serve(&host, "async_echo", &["server", ADDRESS]);
    let mut client = example(&host, "async_echo", &["client", ADDRESS]);
    client.env("SOFTVERBS_FAULT", "latency=10ms").succeeds();
    server.wait_until_it_prints("has left after 100 messages");
}

#[test]
#[cfg(feature = "tokio")]
fn srq_server() {
    let host = Host::local();
    let server = serve(&host, "srq_server", &[ADDRESS]);
    let clients = [(); 3].map(|()| example(&host, "async_echo", &["client", ADDRESS]).start());
    let _ = clients.map(Process::succeeds);
    server.wait_until_it_prints("fewer than 8 receives were left");
    server.wait_until_it_prints("has left");
}

#[test]
#[cfg(all(feature = "tokio", feature = "system-tests"))]
fn a_stock_c_client_talks_to_the_echo_servers() {
    for (name, arguments, farewell) in [
        (
            "async_echo",
            &["server", ADDRESS][..],
            "has left after 1 messages",
        ),
        ("srq_server", &[ADDRESS], "has left"),
    ] {
        let host = Host::local();
        let server = serve(&host, name, arguments);
        let client = host
            .run("rdma_client")
            .args(["-s", "127.0.0.1", "-p", "7471"])
            .succeeds();
        assert!(client.stdout.contains("end 0"), "{}", client.stdout);
        server.wait_until_it_prints(farewell);
    }
}
