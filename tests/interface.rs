//! Which interface the device belongs to.

mod common;

use common::{Host, Run};

/// The IPv4 address that `ibv_devinfo` shows as GID 1.
fn gid_1(host: &Host, options: &[&str]) -> String {
    let mut command = host.softverbs();
    let command = command
        .arg("run")
        .args(options)
        .args(["--", "ibv_devinfo", "-v"]);
    let output = command.succeeds().stdout;
    let line = output
        .lines()
        .find(|line| line.contains("GID[  1]"))
        .expect("a second GID");
    let (_, rest) = line.split_once("::ffff:").expect("an IPv4 GID");
    rest.split(',').next().unwrap_or_default().into()
}

#[test]
fn the_default_route_comes_first_then_any_ipv4_address_then_loopback() {
    let host = Host::isolated();
    host.ip("address add 198.51.100.1/24 dev veth1");
    assert_eq!(gid_1(&host, &[]), "192.0.2.1");
    host.ip("route replace default dev veth1");
    assert_eq!(gid_1(&host, &[]), "198.51.100.1");
    assert_eq!(gid_1(&host, &["--netdev", "veth0"]), "192.0.2.1");

    host.ip("address flush dev veth1");
    host.ip("route flush exact 0/0");
    assert_eq!(gid_1(&host, &[]), "192.0.2.1");
    host.ip("address flush dev veth0");
    assert_eq!(gid_1(&host, &[]), "127.0.0.1");
}
