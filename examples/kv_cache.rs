//! A cache of large values. A client names its own memory in a request, and the server moves the
//! value with one RDMA read or write. Neither program copies it.
//!
//! `kv_cache 127.0.0.1:7471 serve`, and then `kv_cache 127.0.0.1:7471 put KEY FILE` and
//! `kv_cache 127.0.0.1:7471 get KEY FILE`. Ctrl-C stops the server once its transfers have ended.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use softverbs::*;
use tokio::signal::unix::{SignalKind, signal};
use tokio::{select, sync::watch, task::JoinSet};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MAX_VALUE: usize = 1 << 20;
const MAX_VALUES: usize = 24;
const TIMEOUT: Duration = Duration::from_secs(30);

struct Cache {
    blocks: Pool,
    /// The oldest value comes first. A value's block is free when no transfer uses it either.
    values: Mutex<VecDeque<(String, FrozenBuffer)>>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let pd = Device::system_or_software()?.protection_domain()?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [address, "serve"] => serve(&pd, address.parse()?).await?,
        [address, "put", key, file] => {
            let value = pd.register_read_only(std::fs::read(file)?, Access::READ)?;
            let from = value.remote().expect("peers may read it");
            call(&pd, address.parse()?, &format!("put {from} {key}")).await?;
        }
        [address, "get", key, file] => {
            let room = pd.register_shared(vec![0; MAX_VALUE], Access::WRITE)?;
            let request = format!("get {} {key}", room.remote());
            let len = call(&pd, address.parse()?, &request).await?;
            let value: Vec<u8> = room.into_owner().map_err(|_| "cannot deregister")?;
            std::fs::write(file, value.get(..len).ok_or("the length is wrong")?)?;
        }
        _ => Err("usage: kv_cache ADDRESS serve | put KEY FILE | get KEY FILE")?,
    }
    Ok(())
}

async fn serve(pd: &ProtectionDomain, address: SocketAddr) -> Result<()> {
    // The blocks beyond `MAX_VALUES` are for transfers in progress.
    let blocks = pd.register_pool(vec![0; (MAX_VALUES + 8) * MAX_VALUE], MAX_VALUE)?;
    let values = Mutex::default();
    let cache = Arc::new(Cache { blocks, values });
    let mut interrupts = signal(SignalKind::interrupt())?;
    let (stop, mut peers) = (watch::Sender::new(()), JoinSet::new());
    let listener = Listener::bind(pd, address)?;
    println!("listening at {} on {}", listener.local_addr(), pd.device());
    loop {
        select! {
            request = listener.next_request_async() => {
                peers.spawn(attend(pd.clone(), request?, Arc::clone(&cache), stop.subscribe()));
            }
            Some(ended) = peers.join_next() => ended?.unwrap_or_else(|error| eprintln!("{error}")),
            _ = interrupts.recv() => break,
        }
    }
    drop((listener, stop));
    peers.join_all().await;
    println!("stopped with {} values", cache.values.lock().unwrap().len());
    Ok(())
}

/// Serves one peer until it leaves, or the server stops. A request that has begun is finished.
async fn attend(
    pd: ProtectionDomain,
    request: ConnectRequest,
    cache: Arc<Cache>,
    mut stop: watch::Receiver<()>,
) -> Result<()> {
    let options = ConnectionOptions::new().timeout(TIMEOUT);
    let mut peer = options.accept(&pd, request)?;
    while let Some(request) = select! {
        request = peer.handle().receive() => request?,
        _ = stop.changed() => None,
    } {
        let reply = match cache.answer(peer.handle(), request.bytes()).await {
            Ok(len) => len.to_string(),
            Err(error) => format!("refused: {error}"),
        };
        peer.send_async(reply.as_bytes()).await?;
    }
    Ok(peer.close().await?)
}

impl Cache {
    /// Carries out `put REGION KEY` or `get REGION KEY`, and returns the length of the value.
    async fn answer(&self, peer: &QueuePairHandle, request: &[u8]) -> Result<usize> {
        match str::from_utf8(request)?.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["put", from, key] => {
                let block = self.blocks.take_async().await;
                let value = peer.read(block, from.parse()?).await?.freeze();
                let mut values = self.values.lock().unwrap();
                values.retain(|(other, _)| other != key);
                if values.len() == MAX_VALUES {
                    values.pop_front();
                }
                values.push_back((key.into(), value.clone()));
                Ok(value.len())
            }
            ["get", to, key] => {
                let value = self.find(key).ok_or("no such key")?;
                Ok(peer.write(value, to.parse()?).await?.len())
            }
            _ => Err("no such request".into()),
        }
    }

    fn find(&self, key: &str) -> Option<FrozenBuffer> {
        let values = self.values.lock().unwrap();
        Some(values.iter().find(|(other, _)| other == key)?.1.clone())
    }
}

/// Sends a request, and returns the length in the reply. After a failure it connects again.
async fn call(pd: &ProtectionDomain, address: SocketAddr, request: &str) -> Result<usize> {
    for pause in (0..10).map(|attempt| Duration::from_millis(20 << attempt)) {
        match exchange(pd, address, request).await {
            Ok(reply) => return reply.parse().map_err(|_| reply.into()),
            Err(error) => eprintln!("{error}; connecting again"),
        }
        tokio::time::sleep(pause).await;
    }
    Err("the server cannot be reached".into())
}

async fn exchange(pd: &ProtectionDomain, address: SocketAddr, request: &str) -> Result<String> {
    let options = ConnectionOptions::new().timeout(TIMEOUT);
    let mut server = options.connect_async(pd, address).await?;
    server.send_async(request.as_bytes()).await?;
    // A server that is only late must not reach our memory during the next attempt.
    let reply = server.handle().receive().await;
    let reply = reply.inspect_err(|_| server.abort())?;
    Ok(str::from_utf8(reply.ok_or("the server is stopping")?.bytes())?.into())
}
