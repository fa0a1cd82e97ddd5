//! Reads another process's memory with a future for each request, and prints the mean time of a read.
//!
//! `read_bandwidth server 127.0.0.1:7471`, and then `read_bandwidth client 127.0.0.1:7471`.

#![forbid(unsafe_code)]

use std::time::Instant;

use softverbs::{Access, Connection, Device, Listener, RemoteRegion};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SIZE: usize = 1 << 20;
/// Each task has one read in flight.
const TASKS: u32 = 16;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let usage = "usage: read_bandwidth server|client ADDRESS [READS]";
    let (role, address) = arguments.next().zip(arguments.next()).ok_or(usage)?;
    let reads: u32 = arguments.next().map_or(Ok(1000), |text| text.parse())?;

    // As in perftest, each side has one buffer on its heap, which all requests use.
    let pd = Device::system_or_software()?.protection_domain()?;
    let memory = pd.register_shared(vec![1; SIZE], Access::READ)?;
    match &*role {
        "server" => {
            let mut client = Listener::bind(&pd, address)?.accept_async().await?;
            client.send_async(&memory.remote().to_bytes()).await?;
            println!("{}", client.handle().closed().await);
        }
        "client" => {
            let server = Connection::connect_async(&pd, address.parse()?).await?;
            let greeting = server.handle().receive().await?;
            let from = RemoteRegion::from_bytes(greeting.ok_or("the server hung up")?.bytes())?;
            let (start, mut tasks) = (Instant::now(), JoinSet::new());
            for task in 0..TASKS {
                let (server, mut into) = (server.handle().clone(), memory.slice(..));
                tasks.spawn(async move {
                    for _ in (task..reads).step_by(TASKS as usize) {
                        into = server.read(into, from).await?;
                    }
                    Ok::<_, softverbs::Error>(())
                });
            }
            while let Some(outcome) = tasks.join_next().await {
                outcome??;
            }
            let micros = start.elapsed().as_secs_f64() * 1e6 / f64::from(reads);
            println!("{micros:.4} µs each read of 1 MiB, on {}", pd.device());
            server.close().await?;
        }
        _ => return Err(usage.into()),
    }
    Ok(())
}
