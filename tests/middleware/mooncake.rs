//! The benchmark of Mooncake's transfer engine.

use std::fs;

use rustix::process::Signal;

use crate::common::{Host, Run};
use crate::{assert_moved, logged};

const BATCH: usize = 16;
const BLOCK: usize = 64 << 10;

fn transfer(operation: &str) {
    let host = Host::isolated();
    let start = |role: &str| {
        let arguments = format!(
            "--metadata_server=P2PHANDSHAKE --local_server_name={} --protocol=rdma \
             --device_name=softverbs0 --threads=2 --batch_size={BATCH} --block_size={BLOCK} \
             --buffer_size={} {role}",
            host.address(),
            16 * BATCH * BLOCK
        );
        logged(&host, "transfer_engine_bench", &arguments).start()
    };
    let target = start("--mode=target");
    // It says nothing when it has registered its memory, but goes to sleep.
    target.wait_until("it is ready", || {
        let waits_in = fs::read_to_string(format!("/proc/{}/wchan", target.id()));
        target.stderr().contains("DRAM is used") && waits_in.is_ok_and(|f| f.contains("nanosleep"))
    });
    let log = target.stderr();
    let (_, rest) = log.split_once("listening on ").expect("an address");
    let segment = rest.lines().next().unwrap_or_default();

    let role = format!("--segment_id={segment} --operation={operation} --duration=1");
    let initiator = start(&role).succeeds();
    assert!(initiator.stderr.contains("Test completed"), "{initiator}");
    target.signal(Signal::TERM);
    for side in [initiator, target.succeeds()] {
        assert_moved(&side, "RC", BATCH * BLOCK);
    }
}

#[test]
#[ignore = "`cargo xtask compat` installs the program, and runs this"]
fn read() {
    transfer("read");
}

#[test]
#[ignore = "`cargo xtask compat` installs the program, and runs this"]
fn write() {
    transfer("write");
}
