//! Ceph's RDMA messenger, between a monitor, an OSD and a client on three hosts.

use std::fs;

use crate::common::{Host, Run};
use crate::{assert_moved, checked_cluster, source};

const SIZE: usize = 8 << 20;

#[test]
#[ignore = "`cargo xtask compat` installs the programs, and runs this"]
fn an_object_is_stored_and_fetched() {
    let machine = Host::local();
    let mut written = vec![0; SIZE];
    fastrand::Rng::with_seed(1).fill(&mut written);
    fs::write(machine.home().join("written"), &written).expect("the object");

    let mut cluster = checked_cluster(&machine, "--hosts 3 -- sh");
    let outcome = cluster.arg(source("ceph.sh")).succeeds();
    let read = fs::read(machine.home().join("read")).expect("the fetched object");
    assert!(read == written, "the object has changed: {outcome}");
    // It travels to the OSD and back, and is counted at both ends.
    assert_moved(&outcome, "RC", 4 * SIZE);
}
