//! Stock programs between two users of one host, and in a sandbox that lets no memory be shared.

mod common;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use common::{Host, Process, Run, SOFTVERBS, listens_on_cm, listens_on_tcp};
use rustix::process::{Signal, geteuid};

#[derive(Clone, Copy)]
enum User {
    Root,
    Other,
}

/// Runs a line of words under root's `softverbs run`. For the other user it is a child that has changed
/// its user, so it must be able to load root's libraries.
fn run(host: &Host, user: User, line: &str) -> Command {
    // Without real root, a second user namespace gives the program another id.
    let change = match (user, geteuid().is_root()) {
        (User::Root, _) => "env",
        (User::Other, true) => "setpriv --reuid=65534 --regid=65534 --clear-groups",
        (User::Other, false) => "unshare --map-user=54321",
    };
    let mut command = host.softverbs();
    command.env_remove("XDG_CACHE_HOME").args(["run", "--"]);
    command.args(change.split(' ')).args(line.split(' '));
    command
}

fn serve(host: &Host, user: User, line: &str) -> Process {
    let server = run(host, user, line).start();
    server.wait_until("it listens", || {
        listens_on_tcp(server.id()) || listens_on_cm(server.id())
    });
    server
}

/// Each user is the server in turn. The client's line ends with the server's address.
fn converse(server: &str, client: &str) {
    let host = Host::isolated();
    for [first, second] in [[User::Root, User::Other], [User::Other, User::Root]] {
        let server = serve(&host, first, server);
        run(&host, second, client).arg(host.address()).succeeds();
        server.succeeds();
    }
}

#[test]
fn the_ping_pongs_run_between_users() {
    for program in ["rc", "uc", "ud", "srq", "xsrq"] {
        let line = format!("ibv_{program}_pingpong -g 1 -n 200");
        converse(&line, &line);
    }
}

#[test]
fn perftest_runs_between_users() {
    for program in ["ib_write_bw", "ib_read_bw", "ib_send_bw"] {
        let line = format!("{program} -F -x 1 -n 200");
        converse(&line, &line);
    }
}

#[test]
fn the_connection_manager_connects_users() {
    converse("ucmatose -c 4", "ucmatose -c 4 -s");
    converse("udaddy", "udaddy -s");
}

#[test]
fn users_have_one_port_space() {
    let host = Host::isolated();
    let _holder = serve(&host, User::Root, "rping -s -p 7001");
    let second = run(&host, User::Other, "rping -s -p 7001").finish();
    assert!(second.stderr.contains("rdma_bind_addr"), "{second}");
}

/// A client that goes on for ever, once it has exchanged some messages with its server.
fn endless_rping(host: &Host) -> [Process; 2] {
    let server = serve(host, User::Root, "rping -s -V -a 127.0.0.1");
    let client = run(host, User::Other, "rping -c -V -v -a 127.0.0.1").start();
    client.wait_until_it_prints("rdma-ping-9:");
    [server, client]
}

#[test]
fn the_death_of_another_users_process_is_a_disconnection() {
    for victim in [0, 1] {
        let host = Host::isolated();
        let ends = endless_rping(&host);
        ends[victim].signal(Signal::KILL);
        let survivor = &ends[1 - victim];
        survivor.wait_until("it hears", || {
            survivor.stderr().contains("DISCONNECT EVENT")
        });
    }
}

#[test]
fn packets_between_users_need_no_udp_socket() {
    let host = Host::isolated();
    let _server = serve(&host, User::Root, "ibv_rc_pingpong -g 1 -n 2000000000");
    let _client = run(
        &host,
        User::Other,
        "ibv_rc_pingpong -g 1 -n 2000000000 127.0.0.1",
    )
    .start();
    common::wait_until("`softverbs ps` shows the link", || {
        let ps = host.softverbs().args(["ps", "--json"]).finish();
        ps.stdout.contains(r#""socket""#)
    });
    let mut cat = host.command("cat");
    let sockets = cat.args(["/proc/net/udp", "/proc/net/udp6"]).succeeds();
    assert_eq!(sockets.stdout.lines().count(), 2, "{sockets}");
}

#[test]
fn a_child_that_changes_its_user_loads_the_libraries_whatever_roots_home_and_umask() {
    let host = Host::isolated();
    let home = host.home().join("root");
    fs::create_dir(&home).unwrap();
    fs::set_permissions(&home, Permissions::from_mode(0o700)).unwrap();
    let child = run(&host, User::Other, "sh -c");
    let mut sh = host.command("sh");
    sh.args(["-c", r#"umask 077; exec "$@""#, "sh", SOFTVERBS]);
    sh.args(child.get_args())
        .arg("printenv LD_PRELOAD; ibv_devices");
    sh.env_remove("XDG_CACHE_HOME").env("HOME", home);
    let outcome = sh.env("TMPDIR", host.home()).succeeds();
    assert!(outcome.stdout.contains("softverbs0 "), "{outcome}");
    assert_eq!(outcome.stderr, "");

    let library = Path::new(outcome.stdout.split(':').next().unwrap());
    let modes = library.ancestors().take(3);
    let modes = Vec::from_iter(modes.map(|path| path.metadata().unwrap().mode() & 0o777));
    assert_eq!(modes, [0o644, 0o755, 0o755], "{library:?}");
}

/// Runs a server and its client inside one sandbox, which has only a loopback interface of its own.
fn converse_under_gvisor(line: &str) {
    let script = r#"$0 & server=$!
        until grep -q ':4853 .* 0A ' /proc/net/tcp /proc/net/tcp6; do kill -0 $server; sleep 0.1; done
        $0 127.0.0.1
        wait $server"#;
    let host = Host::local();
    let mut runsc = host.command("runsc");
    runsc.args(["--rootless", "--network=none", "do"]);
    runsc.args([SOFTVERBS, "run", "--", "sh", "-ec", script, line]);
    let outcome = runsc.succeeds();
    assert!(!outcome.stderr.contains("softverbs"), "{outcome}");
}

#[test]
fn the_ping_pongs_run_under_gvisor() {
    for program in ["rc", "uc", "ud"] {
        converse_under_gvisor(&format!("ibv_{program}_pingpong -g 1 -n 200 -c"));
    }
    converse_under_gvisor("ibv_rc_pingpong -g 1 -n 200 -c -e");
}

#[test]
fn ib_write_bw_runs_under_gvisor() {
    converse_under_gvisor("ib_write_bw -F -x 1 -n 200");
}
