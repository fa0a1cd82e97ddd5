//! An echo server on tokio, with a task for each client, and a client that checks its echoes.
//!
//! `async_echo server 127.0.0.1:7471`, and then `async_echo client 127.0.0.1:7471`. rdma-core's
//! `rdma_client -s 127.0.0.1` is a client too.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::time::Duration;

use softverbs::{Connection, Device, Listener, ProtectionDomain};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let usage = "usage: async_echo server|client ADDRESS";
    let (role, address) = arguments.next().zip(arguments.next()).ok_or(usage)?;
    let pd = Device::system_or_software()?.protection_domain()?;
    match &*role {
        "server" => serve(&pd, address.parse()?).await,
        "client" => call(&pd, address.parse()?).await,
        _ => Err(usage.into()),
    }
}

async fn serve(pd: &ProtectionDomain, address: SocketAddr) -> Result<()> {
    let listener = Listener::bind(pd, address)?;
    println!("listening at {} on {}", listener.local_addr(), pd.device());
    loop {
        let client = listener.accept_async().await?;
        tokio::spawn(async move {
            let peer = client.peer_addr();
            match echo(client).await {
                Ok(count) => println!("{peer} has left after {count} messages"),
                Err(error) => eprintln!("{peer}: {error}"),
            }
        });
    }
}

async fn echo(mut client: Connection) -> softverbs::Result<u64> {
    let (mut room, mut count) = (vec![0; client.max_message()], 0);
    while let Some(message) = client.receive_async(&mut room).await? {
        client.send_async(message).await?;
        count += 1;
    }
    Ok(count)
}

async fn call(pd: &ProtectionDomain, address: SocketAddr) -> Result<()> {
    let mut server = Connection::connect_async(pd, address).await?;
    let mut room = vec![0; server.max_message()];
    for count in 1..=100 {
        let message = "echo ".repeat(count);
        server.send_async(message.as_bytes()).await?;
        let echo = tokio::time::timeout(Duration::from_secs(60), server.receive_async(&mut room));
        if echo.await?? != Some(message.as_bytes()) {
            return Err("the echo is not what was sent".into());
        }
    }
    println!("100 messages came back");
    Ok(())
}
