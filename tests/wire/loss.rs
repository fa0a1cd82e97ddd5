//! A network that loses packets.

use crate::common::{Host, Run};
use crate::{case, checked, command, counter, serve};

/// Makes a host drop one in twenty of the RoCE packets that reach it through `interface`.
fn make_lossy(host: &Host, interface: &str) {
    let rules = "add table inet loss; \
        add chain inet loss input { type filter hook input priority 0; }; \
        add rule inet loss input udp dport 4791 numgen random mod 100 < 5 drop";
    // Otherwise a run of packets crosses as one, and is lost only whole.
    host.ip(&format!("link set {interface} gso_max_segs 1"));
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    host.command("nft").env("PATH", path).arg(rules).succeeds();
}

fn lossy_pair() -> [Host; 2] {
    let hosts = Host::pair();
    for (host, number) in hosts.iter().zip(1..) {
        host.ip(&format!("address add 2001:db8::{number}/64 dev eth0 nodad"));
        make_lossy(host, "eth0");
    }
    hosts
}

#[test]
fn xrc_does_everything_once() {
    let host = Host::isolated();
    make_lossy(&host, "lo");
    assert_eq!(counter(&host, "port_xmit_retransmissions"), 0);
    case(&host, "", "xrc_does_everything_once::processes");
    assert!(counter(&host, "port_xmit_retransmissions") > 0);
}

#[test]
fn uc_delivers_whole_messages_in_order_or_not_at_all() {
    let host = Host::isolated();
    make_lossy(&host, "lo");
    let name = "uc_delivers_whole_messages_in_order_or_not_at_all::processes";
    case(&host, "", name);
}

#[test]
fn every_operation_happens_once_with_the_right_bytes() {
    let ([here, there], program) = (lossy_pair(), checked());
    assert_eq!(counter(&there, "port_xmit_retransmissions"), 0);
    let pairs = [(here.address(), 7001), ("2001:db8::1", 7002)].map(|(address, port)| {
        let server = serve(&here, "", &format!("{program} serve {address} {port} 1"));
        let client = format!("{program} call {address} {port} 60");
        [command(&there, "", &client).start(), server]
    });
    for process in pairs.into_iter().flatten() {
        process.succeeds();
    }
    assert!(counter(&there, "port_xmit_retransmissions") > 0);
}

#[test]
fn connections_are_made_and_ended() {
    let [here, there] = lossy_pair();
    let server = serve(&here, "", "ucmatose -c 20 -C 2");
    command(&there, "", "ucmatose -c 20 -C 2 -s")
        .arg(here.address())
        .succeeds();
    server.succeeds();
}
