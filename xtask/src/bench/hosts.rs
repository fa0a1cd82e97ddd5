//! Two network namespaces joined by a veth pair, which stand in for two hosts.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::namespace::Namespaces;
use crate::process::{Run, wait_until};

pub const INTERFACE: &str = "veth0";
pub const SERVER: &str = "192.0.2.1";
const CLIENT: &str = "192.0.2.2";

/// Returns the namespaces of the server and of the client.
pub fn connect() -> Result<[Namespaces; 2]> {
    let root = Namespaces::with_root();
    let hosts = [root.with_network(), root.with_network()];
    let there = hosts[1].start_inside();
    let peer = format!("peer name {INTERFACE} netns {}", there.id());
    ip(&hosts[0], &format!("link add {INTERFACE} type veth {peer}"))?;
    for (host, address) in hosts.iter().zip([SERVER, CLIENT]) {
        ip(host, "link set lo up")?;
        ip(host, &format!("address add {address}/24 dev {INTERFACE}"))?;
        ip(host, &format!("link set {INTERFACE} mtu 9000 up"))?;
    }
    // UCX ignores an interface that has no carrier yet.
    for host in &hosts {
        wait_until("the veth pair is up", || {
            let mut cat = Command::new("cat");
            host.enter(cat.arg(format!("/sys/class/net/{INTERFACE}/operstate")));
            cat.succeeds().stdout == "up\n"
        });
    }
    Ok(hosts)
}

fn ip(host: &Namespaces, arguments: &str) -> Result<()> {
    let mut ip = Command::new("ip");
    host.enter(ip.args(arguments.split(' ')));
    let status = ip.status().context("cannot run `ip`")?;
    ensure!(status.success(), "`ip {arguments}` ended with {status}");
    Ok(())
}
