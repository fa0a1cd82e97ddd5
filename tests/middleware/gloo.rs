//! gloo, the collectives library of PyTorch, over its ibverbs transport.

use crate::common::{Host, Run};
use crate::{assert_moved, logged, source};

#[test]
fn allreduce() {
    const RANKS: usize = 3;
    /// Three rounds of 100,000 integers, which each rank takes and passes on for each other.
    const BYTES: usize = 2 * 3 * 400_000 * (RANKS - 1);

    let host = Host::isolated();
    let mut compiler = host.command("c++");
    compiler.arg(source("gloo.cc"));
    compiler
        .args(["-o", "gloo", "-lgloo", "-pthread"])
        .succeeds();

    let start = |rank| logged(&host, "./gloo", &format!("{rank} {RANKS} .")).start();
    for rank in (0..RANKS).map(start).collect::<Vec<_>>() {
        assert_moved(&rank.succeeds(), "RC", BYTES);
    }
}
