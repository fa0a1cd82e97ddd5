//! A profile's ids must not lead middleware into a vendor's API. UCX is left every transport of a
//! kind, with Mellanox's own among them.

use crate::common::Host;
use crate::{libfabric, mpi, ucx};

macro_rules! on_each {
    ($($(#[$rarely:meta])* $name:ident: $profile:literal;)*) => {$(
        mod $name {
            use super::*;

            fn host() -> Host {
                Host::isolated().checked().with("SOFTVERBS_PROFILE", $profile)
            }

            #[test]
            $(#[$rarely])*
            fn ucx() {
                ucx::perftest(host(), ("ib", "RC"), "tag_bw", 512 << 10);
                ucx::perftest(host(), ("ud", "UD"), "tag_lat", 64);
            }

            #[test]
            $(#[$rarely])*
            fn libfabric() {
                // By default rxm asks for a CQ of 262,144 entries, which is more than some have.
                let few_peers = host().with("FI_UNIVERSE_SIZE", 16);
                libfabric::pingpong(few_peers, "rdm", 256 << 10, "RC");
                libfabric::pingpong(host(), "dgram", 512, "UD");
            }

            #[test]
            $(#[$rarely])*
            fn mpi() {
                mpi::run(&host(), "ib", "RC");
            }
        }
    )*};
}

on_each! {
    #[ignore = "slow"] mthca_memfull: "mthca-memfull";
    #[ignore = "slow"] mthca_memfree: "mthca-memfree";
    mlx4: "mlx4";
    mlx5: "mlx5";
    #[ignore = "slow"] rxe: "rxe";
}

/// UCX does not poll after it arms a CQ.
#[test]
fn ucx_may_sleep_on_an_adapter_that_raises_an_event_on_arming() {
    let host = Host::isolated().with("SOFTVERBS_PROFILE", "mlx5");
    ucx::perftest(host, ("rc_v", "RC"), "tag_lat -E sleep", 64);
}

#[test]
fn two_devices() {
    let host = || Host::isolated().checked().with("SOFTVERBS_DEVICES", 2);
    ucx::perftest(host(), ("rc", "RC"), "tag_bw", 512 << 10);
    libfabric::pingpong(host(), "msg", 65536, "RC");
}
