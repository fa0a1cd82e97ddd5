//! A key-value store. A `put` is a message to the server. A `get` is an RDMA read of the server's
//! table, which its program never hears of.
//!
//! `key_value 127.0.0.1:7471 serve`, and then `key_value 127.0.0.1:7471 put colour blue` and
//! `key_value 127.0.0.1:7471 get colour`.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex};

use softverbs::{
    Access, Connection, Device, Listener, ProtectionDomain, RemoteRegion, SharedRegion,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SLOTS: usize = 1024;
/// A checksum of the rest, the lengths of the key and the value, and those two. Empty is all zeros.
const SLOT: usize = 256;
const HEAD: usize = 4 + 2;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let open = || Device::system_or_software()?.protection_domain();
    match arguments[..] {
        [address, "serve"] => serve(&open()?, address),
        [address, "put", key, value] => put(&open()?, address, key, value),
        [address, "get", key] => get(&open()?, address, key),
        _ => Err("usage: key_value ADDRESS serve | put KEY VALUE | get KEY".into()),
    }
}

fn serve(pd: &ProtectionDomain, address: &str) -> Result<()> {
    // Clients may read it, and nothing else. The lock is for the server's own threads.
    let table = Arc::new(Mutex::new(pd.shared_region(SLOTS * SLOT, Access::READ)?));
    let listener = Listener::bind(pd, address)?;
    println!("listening at {} on {}", listener.local_addr(), pd.device());
    loop {
        let (client, table) = (listener.accept(None)?, Arc::clone(&table));
        std::thread::spawn(move || {
            attend(client, &table).inspect_err(|error| eprintln!("{error}"))
        });
    }
}

fn attend(mut client: Connection, table: &Mutex<SharedRegion>) -> Result<()> {
    let remote = table.lock().unwrap().remote();
    client.send(&remote.to_bytes())?;
    while let Some(slot) = client.receive(&mut [0; SLOT])? {
        let (key, _) = decode(slot).ok_or("the client sent a damaged entry")?;
        let table = table.lock().unwrap();
        let place = probes(key).find(|offset| {
            let mut there = [0; SLOT];
            table.read(*offset, &mut there);
            decode(&there).is_none_or(|(other, _)| other == key)
        });
        place.inspect(|offset| table.write(*offset, slot));
        drop(table);
        client.send(if place.is_some() {
            b"stored"
        } else {
            b"the table is full"
        })?;
    }
    Ok(())
}

fn connect(pd: &ProtectionDomain, address: &str) -> Result<(Connection, RemoteRegion)> {
    let (mut server, mut room) = (
        Connection::connect(pd, address)?,
        [0; RemoteRegion::ENCODED_LEN],
    );
    let greeting = server.receive(&mut room)?.ok_or("the server hung up")?;
    Ok((server, RemoteRegion::from_bytes(greeting)?))
}

fn put(pd: &ProtectionDomain, address: &str, key: &str, value: &str) -> Result<()> {
    let slot = encode(key.as_bytes(), value.as_bytes()).ok_or("the entry is too long")?;
    let (mut server, _) = connect(pd, address)?;
    server.send(&slot)?;
    match server.receive(&mut [0; 64])?.ok_or("the server hung up")? {
        b"stored" => Ok(()),
        refusal => Err(refusal.escape_ascii().to_string().into()),
    }
}

fn get(pd: &ProtectionDomain, address: &str, key: &str) -> Result<()> {
    let (mut server, table) = connect(pd, address)?;
    for offset in probes(key.as_bytes()) {
        let mut slot = [0; SLOT];
        // A read that meets a write may get some of each, which the checksum shows.
        let is_torn = |slot: &[u8; SLOT]| *slot != [0; SLOT] && decode(slot).is_none();
        server.read(table.slice(offset as u64..)?, &mut slot)?;
        while is_torn(&slot) {
            server.read(table.slice(offset as u64..)?, &mut slot)?;
        }
        match decode(&slot) {
            Some((other, _)) if other != key.as_bytes() => {}
            Some((_, value)) => {
                println!("{}", String::from_utf8_lossy(value));
                return Ok(());
            }
            None => break,
        }
    }
    Err("no such key".into())
}

/// The offsets of the slots that `key` may be in, in the order in which they are tried.
fn probes(key: &[u8]) -> impl Iterator<Item = usize> + use<> {
    let home = crc32fast::hash(key) as usize % SLOTS;
    (0..SLOTS).map(move |step| (home + step) % SLOTS * SLOT)
}

fn encode(key: &[u8], value: &[u8]) -> Option<Vec<u8>> {
    let lengths = [key.len().try_into().ok()?, value.len().try_into().ok()?];
    let mut rest = [&lengths, key, value].concat();
    rest.extend(vec![0; SLOT.checked_sub(4 + rest.len())?]);
    Some([&crc32fast::hash(&rest).to_be_bytes(), &rest[..]].concat())
}

/// The key and the value, unless the slot is empty or torn.
fn decode(slot: &[u8]) -> Option<(&[u8], &[u8])> {
    let (checksum, rest) = slot.split_first_chunk().filter(|_| slot.len() == SLOT)?;
    (*checksum == crc32fast::hash(rest).to_be_bytes()).then_some(())?;
    let (key, after) = slot[HEAD..].split_at_checked(rest[0].into())?;
    Some((key, after.get(..rest[1].into())?))
}
