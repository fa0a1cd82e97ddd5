//! fio's `rdma` engine.

use crate::common::{Host, Run, listens_on_cm};
use crate::{assert_moved, logged};

const BLOCK: usize = 64 << 10;
/// fio connects with no RNR retries, so its server needs a receive ready for every block.
const BLOCKS: usize = 32;

fn transfer(verb: &str) {
    let (host, size) = (Host::isolated(), BLOCKS * BLOCK);
    let start = |role: &str| {
        // As a thread, the job listens in the process that we know.
        let job = "--name=job --thread --ioengine=rdma --port=8998";
        logged(
            &host,
            "fio",
            &format!("{job} --bs={BLOCK} --size={size} {role}"),
        )
        .start()
    };
    let server = start(&format!("--rw=read --iodepth={BLOCKS}"));
    server.wait_until("it listens", || listens_on_cm(server.id()));
    let address = host.address();
    let client = start(&format!(
        "--rw=write --iodepth=4 --verb={verb} --hostname={address}"
    ));
    assert_moved(&client.succeeds(), "RC", size);
    server.succeeds();
}

#[test]
fn write() {
    transfer("write");
}

#[test]
fn read() {
    transfer("read");
}

#[test]
fn send() {
    transfer("send");
}
