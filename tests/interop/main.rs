//! Stock programs and a Rust example run between softverbs and the kernel's Soft-RoCE, with each as the server.

#[path = "../common/mod.rs"]
mod common;
mod guest;
#[cfg(feature = "tokio")]
mod kv_cache;
#[path = "../check/stacks.rs"]
mod stacks;
mod system;

use std::process::{Command, ExitCode};
use std::sync::{Arc, Mutex, PoisonError};

use common::{Host, Run, listens_on_cm, listens_on_tcp};
use guest::Guest;
use libtest_mimic::{Arguments, Trial};

const OUR_IPV6: &str = "2001:db8::1";

/// A server's line and its client's, in which `=` repeats the server's. `ADDR` and `ADDR6` are the
/// server's addresses. On both sides GID 0 is link-local, 1 is IPv4, and 2 is the other IPv6 one.
const PAIRS: &[(&str, &str)] = &[
    ("ibv_rc_pingpong -g 1 -n 100 -c", "= ADDR"),
    ("ibv_rc_pingpong -g 1 -n 20 -s 100000 -e", "= ADDR"),
    ("ibv_rc_pingpong -g 0 -n 100 -c", "= ADDR"),
    ("ibv_rc_pingpong -g 2 -n 100 -c", "= ADDR"),
    ("ibv_uc_pingpong -g 1 -n 100 -c", "= ADDR"),
    ("ibv_ud_pingpong -g 1 -n 100 -s 1000", "= ADDR"),
    ("ibv_ud_pingpong -g 2 -n 100 -s 1000", "= ADDR"),
    ("ib_send_lat -x 1 -F -n 50", "= ADDR"),
    ("ib_send_bw -x 1 -F -n 50", "= ADDR"),
    ("ib_write_lat -x 1 -F -n 50", "= ADDR"),
    ("ib_write_bw -x 1 -F -n 50", "= ADDR"),
    ("ib_read_lat -x 1 -F -n 50", "= ADDR"),
    ("ib_read_bw -x 1 -F -n 50", "= ADDR"),
    ("ib_atomic_lat -x 1 -F -n 50", "= ADDR"),
    ("ib_atomic_bw -x 1 -F -n 50 -A CMP_AND_SWAP", "= ADDR"),
    ("rping -s -a ADDR -C 10 -V", "rping -c -a ADDR -C 10 -V"),
    (
        "rping -s -a ADDR6 -C 3 -S 50000 -V",
        "rping -c -a ADDR6 -C 3 -S 50000 -V",
    ),
    // It lasts long enough for the kernel to get our probes.
    ("ib_write_bw -R -F -s 1024 -D 4", "= ADDR"),
    ("ucmatose -c 4", "= -s ADDR"),
    ("udaddy", "= -s ADDR"),
];

fn main() -> ExitCode {
    let [host, switch] = Host::pair();
    // The guest takes the second host's address, with a MAC address of its own.
    host.ip("neighbour flush dev eth0 nud permanent");
    host.ip(&format!("address add {OUR_IPV6}/64 dev eth0 nodad"));
    let (host, guest) = (Arc::new(host), Arc::new(Mutex::new(Guest::boot(switch))));

    let mut trials = Vec::new();
    for &(server, client) in PAIRS {
        for (role, run) in [
            ("server", serve as fn(&_, &mut _, &_, &_)),
            ("client", call),
        ] {
            let (host, guest) = (host.clone(), guest.clone());
            trials.push(Trial::test(format!("as_{role}::{server}"), move || {
                let mut guest = guest.lock().unwrap_or_else(PoisonError::into_inner);
                run(&host, &mut guest, server, &client.replace('=', server));
                Ok(())
            }));
        }
    }
    #[cfg(feature = "tokio")]
    for (role, run) in [
        ("server", kv_cache::serve as fn(&_, &mut _)),
        ("client", kv_cache::call),
    ] {
        let (host, guest) = (host.clone(), guest.clone());
        trials.push(Trial::test(format!("as_{role}::kv_cache"), move || {
            run(
                &host,
                &mut guest.lock().unwrap_or_else(PoisonError::into_inner),
            );
            Ok(())
        }));
    }
    for (name, test) in system::TESTS {
        let guest = guest.clone();
        trials.push(Trial::test(format!("system::{name}"), move || {
            test(&mut guest.lock().unwrap_or_else(PoisonError::into_inner));
            Ok(())
        }));
    }
    // There is one guest, with one set of ports.
    let arguments = Arguments {
        test_threads: Some(1),
        ..Arguments::from_args()
    };
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn serve(host: &Host, guest: &mut Guest, server: &str, client: &str) {
    let fill = |line: &str| {
        line.replace("ADDR6", OUR_IPV6)
            .replace("ADDR", host.address())
    };
    let serving = ours(host, &fill(server)).start();
    serving.wait_until("it listens", || {
        listens_on_cm(serving.id()) || listens_on_tcp(serving.id())
    });
    check(&guest.start(&fill(client), false).succeeds());
    check(&serving.succeeds().stdout);
}

fn call(host: &Host, guest: &mut Guest, server: &str, client: &str) {
    let fill = |line: &str| {
        line.replace("ADDR6", guest::IPV6)
            .replace("ADDR", guest::IPV4)
    };
    let serving = guest.start(&fill(server), true);
    check(&ours(host, &fill(client)).succeeds().stdout);
    check(&serving.succeeds());
}

fn ours(host: &Host, line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = host.run(words.next().expect("a program"));
    command.args(words);
    command
}

/// The ping-pongs exit with 0 even when the bytes are wrong.
fn check(output: &str) {
    assert!(!output.contains("invalid data"), "{output}");
}
