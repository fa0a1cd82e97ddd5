//! Whose traffic the port's counters sum.

use crate::common::{Host, Run, compile};

/// Linux gives the inode number of a namespace that has ended to the next one.
#[test]
fn a_new_network_namespace_starts_at_zero() {
    let (host, program) = (
        Host::isolated(),
        compile("packets", &["tests/wire/packets.c"]),
    );
    // The program checks that its counters hold exactly the packets that it has sent.
    let script = r#"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up
        exec "$0" run --netdev lo --link udp -- "$1" dropped"#;
    for _ in 0..6 {
        let mut unshare = host.command("unshare");
        unshare.args(["--net", "sh", "-ec", script, crate::common::SOFTVERBS]);
        unshare.arg(&program).succeeds();
    }
}
