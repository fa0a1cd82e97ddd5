//! NIXL, the transfer library of inference servers, between two Python processes.

use crate::common::{Host, Run};
use crate::{assert_moved, checked_cluster, source};

/// A write and a read of 8 MiB each, counted at both ends.
const BYTES: usize = 2 * 2 * (8 << 20);

#[test]
#[ignore = "`cargo xtask compat` installs the package, and runs this"]
fn a_write_and_a_read_between_two_hosts() {
    let machine = Host::local();
    let mut cluster = checked_cluster(&machine, "--each -- python3");
    let outcome = cluster.arg(source("nixl_transfer.py")).succeeds();
    let verdicts = outcome.stdout.matches("the data is right").count();
    assert_eq!(verdicts, 2, "{outcome}");
    assert_moved(&outcome, "RC", BYTES);
}
