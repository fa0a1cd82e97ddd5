//! What a device does with callers that it shares nothing with, whatever they send.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use softverbs_model::settings::LinkChoice;
use softverbs_model::{QpnBlock, Settings};
use softverbs_os::random;
use softverbs_os::socket::LocalConnection;

use super::message::{Hello, MAX_LEN};
use super::{Message, block_name};
use crate::arena::owner::Doorbell;
use crate::driver::{Driver, Session};
use crate::link::Links;

fn open() -> Session {
    let settings = Settings {
        link: LinkChoice::Shm,
        fabric: format!("test-{:x}", random()),
        ..Settings::default()
    };
    Driver::new(&settings).unwrap().open().unwrap()
}

/// Calls the device, and says that `block` is ours.
fn call(links: &Links, block: QpnBlock) -> LocalConnection {
    let connection = LocalConnection::to(&block_name(links.device.block())).unwrap();
    let (fabric, block) = (links.fabric.id, block.0);
    let greeting = Message::Unshared { fabric, block };
    connection.send(&greeting.encode(), &[]).unwrap();
    connection
}

/// The next answer, which must come with no descriptor.
fn answer(connection: &LocalConnection) -> Result<Message, Errno> {
    connection.wait_until(Instant::now() + Duration::from_secs(60));
    let buffer = &mut [0; MAX_LEN];
    let (bytes, files) = connection.receive(buffer)?;
    assert_eq!(files.len(), 0);
    Ok(Message::decode(bytes).unwrap())
}

/// A datagram for QP 2. The tuple has the fields of its message, which no caller could fill so freely.
fn datagram(has_grh: bool, bytes: &[u8]) -> Message {
    let fields = (
        2u32,
        None::<[u8; 16]>,
        0u32,
        2u32,
        None::<u32>,
        false,
        0u8,
        has_grh,
        bytes,
    );
    Message::Datagram(postcard::from_bytes(&postcard::to_stdvec(&fields).unwrap()).unwrap())
}

#[test]
fn a_caller_that_claims_a_peers_block_gets_nothing_of_that_peers() {
    let session = open();
    let second = Driver::new(&session.context.device.adapter.settings).unwrap();
    let (links, second) = (session.links(), second.open().unwrap());
    let peer = links.fabric.peer(second.links().device.block());
    let caller = call(links, peer.block());
    assert!(matches!(answer(&caller), Ok(Message::Unshared { .. })));

    peer.grant();
    let mut grh_of_a_third_host = [0xfd; 48];
    grh_of_a_third_host[0] = 0x60;
    let hello = Hello {
        fabric: links.fabric.id,
        holder: second.links().device.identity.tag().0,
        guard: 0,
    };
    for message in [
        Message::Hello(hello),
        Message::GrantWanted,
        Message::Grant { shares_pages: true },
        Message::Doorbell(Doorbell::Revoke(u32::MAX)),
        Message::XrcServer {
            index: u32::MAX,
            target: u32::MAX,
        },
        Message::Service(vec![0xff; 3]),
        datagram(false, &[0; 39]),
        datagram(true, &grh_of_a_third_host),
        datagram(false, &[0; 40]),
    ] {
        caller.send(&message.encode(), &[]).unwrap();
    }
    // Only the last is answered. A message that cannot be decoded then ends the connection.
    caller.send(b"nonsense", &[]).unwrap();
    assert_eq!(answer(&caller), Ok(Message::DatagramTaken));
    assert_eq!(answer(&caller), Err(Errno::PIPE));
    assert!(!peer.is_gone() && !peer.is_unshared());
}

#[test]
fn a_caller_that_claims_our_block_or_none_is_hung_up_on() {
    let session = open();
    for block in [
        session.links().device.block(),
        QpnBlock(0),
        QpnBlock(u16::MAX),
    ] {
        assert_eq!(answer(&call(session.links(), block)), Err(Errno::PIPE));
    }
}
