//! Bounces eight bytes between two processes, and prints the mean time of one way.
//!
//! `ping_pong server 127.0.0.1:7471`, and then `ping_pong client 127.0.0.1:7471`.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use softverbs::{Device, Listener, QueuePair, Request};

const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let usage = "usage: ping_pong server|client ADDRESS [ROUNDS]";
    let (role, address) = arguments.next().zip(arguments.next()).ok_or(usage)?;
    let rounds: u32 = arguments.next().map_or(Ok(10_000), |text| text.parse())?;

    let device = Device::system_or_software()?;
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue()?);
    let mut qp = QueuePair::rc(&pd, &cq).build()?;
    qp.post_receives(pd.pool(16, 8)?.drain())?;
    match &*role {
        "server" => (Listener::bind(&pd, address)?.next_request(None)?).accept(&mut qp, &[])?,
        "client" => _ = qp.connect_to(address, &[], PATIENCE)?,
        _ => return Err(usage.into()),
    }

    let start = Instant::now();
    if role == "client" {
        qp.post(Request::send(b"pingpong").unsignaled())?;
    }
    for _ in 0..rounds {
        let ball = cq
            .spin(PATIENCE)?
            .into_result()?
            .into_buffer()
            .ok_or("no ball")?;
        qp.post(Request::send(&ball[..]).unsignaled())?;
        qp.post_receive(ball)?;
    }
    let micros = start.elapsed().as_secs_f64() * 1e6 / f64::from(rounds) / 2.0;
    println!("{micros:.4} µs each way, on {device}");
    if role == "server" {
        // Leaving now could flush the last answer. Another ball, or a flush, says that it arrived.
        let _ = cq.wait(PATIENCE)?;
    }
    Ok(())
}
