//! UD and multicast on the wire.

use crate::common::{Host, Run};
use crate::{case, command};

#[test]
fn the_ip_header_has_what_the_address_handle_says() {
    let name = "the_ip_header_has_what_the_address_handle_says";
    case(&Host::isolated(), "", name);
}

#[test]
fn ipv6_multicast_reaches_the_other_host() {
    let [here, there] = Host::pair();
    here.ip("address add 2001:db8::1/64 dev eth0 nodad");
    there.ip("address add 2001:db8::2/64 dev eth0 nodad");
    let member = command(&here, "", "stdbuf -oL mckey -m ff05::1234 -b 2001:db8::1").start();
    member.wait_until_it_prints("receiving data transfers");
    command(&there, "", "mckey -m ff05::1234 -b 2001:db8::2 -s").succeeds();
    member.succeeds();
}
