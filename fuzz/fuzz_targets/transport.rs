//! Any packets, mixed into a live connection, keep both ends within their buffers.

#![no_main]

use softverbs_model::ImmOrInv;
use softverbs_roce::packet::TransportService;
use softverbs_roce::transport::WqeOp;
use softverbs_roce::transport::sim::{MTU, Sim, config, range};

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<(bool, &[u8])>)| {
    let (reliable, datagrams) = input;
    let service = if reliable {
        TransportService::Rc
    } else {
        TransportService::Uc
    };
    let mut sim = Sim::new(service, config(), 0);
    let (length, imm_or_inv) = (40 * MTU + 1, ImmOrInv::None);
    for _ in 0..2 {
        if reliable {
            sim.post(WqeOp::Read(range(0, length)), vec![0; length as usize]);
        }
        sim.post(WqeOp::Send { length, imm_or_inv }, vec![0; length as usize]);
    }
    for (step, datagram) in datagrams {
        if step {
            sim.step();
        }
        sim.deliver(datagram);
    }
    sim.run();
    let failed = sim.client.completions.last().is_some_and(Result::is_err);
    assert!(failed || sim.client.queue.is_empty(), "a request is stuck");
});
