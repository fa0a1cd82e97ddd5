//! UCX, through its benchmark.

use crate::common::{Host, Run};
use crate::{assert_moved, logged};

/// With two tests at once, each turn of a ping-pong may cost a time slice.
const ITERATIONS: usize = 100;

/// `rc_v` is `rc_verbs`, with `ud_verbs` only to set connections up.
const RC: (&str, &str) = ("rc_v", "RC");
const UD: (&str, &str) = ("ud_v", "UD");

pub fn perftest(host: Host, (transport, qp_type): (&str, &str), test: &str, size: usize) {
    let start = |server: &str| {
        let arguments = format!("{server} -t {test} -s {size} -n {ITERATIONS} -w 1");
        let mut command = logged(&host, "ucx_perftest", &arguments);
        command.env("SOFTVERBS_RDMA_ONLY", "1");
        command.env("UCX_TLS", transport).start()
    };
    let server = start("");
    server.wait_until_listening();
    for side in [start(host.address()), server] {
        assert_moved(&side.succeeds(), qp_type, ITERATIONS * size);
    }
}

#[test]
fn the_checker_finds_no_error() {
    for (transport, test, size) in [
        (RC, "tag_bw", 512 << 10),
        (RC, "ucp_put_bw", 16 << 10),
        (UD, "tag_lat", 64),
    ] {
        perftest(Host::isolated().checked(), transport, test, size);
    }
}

macro_rules! on_both_transports {
    ($($name:ident: $test:literal, $size:expr;)*) => {$(
        mod $name {
            #[test]
            fn rc_verbs() {
                super::perftest(super::Host::isolated(), super::RC, $test, $size);
            }

            #[test]
            fn ud_verbs() {
                super::perftest(super::Host::isolated(), super::UD, $test, $size);
            }
        }
    )*};
}

on_both_transports! {
    tag_eager: "tag_lat", 64;
    tag_rendezvous: "tag_bw", 512 << 10;
    put: "ucp_put_bw", 16 << 10;
    get: "ucp_get", 16 << 10;
    fetch_and_add: "ucp_fadd", 8;
    compare_and_swap: "ucp_cswap", 8;
}
