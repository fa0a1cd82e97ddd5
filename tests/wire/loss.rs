//! A network that loses packets.

use crate::common::{Host, Run};
use crate::{checked, command, counter, serve};

/// Two hosts, each of which drops one in twenty of the RoCE packets that reach it.
fn lossy_pair() -> [Host; 2] {
    let hosts = Host::pair();
    let rules = "add table inet loss; \
        add chain inet loss input { type filter hook input priority 0; }; \
        add rule inet loss input udp dport 4791 numgen random mod 100 < 5 drop";
    for (host, number) in hosts.iter().zip(1..) {
        host.ip(&format!(
            "address add 2001:db8::{number}/64 dev veth0 nodad"
        ));
        // Otherwise a run of packets crosses as one, and is lost only whole.
        host.ip("link set veth0 gso_max_segs 1");
        let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
        host.command("nft").env("PATH", path).arg(rules).succeeds();
    }
    hosts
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
