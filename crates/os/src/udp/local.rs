//! Batches of datagrams on Unix connections, for processes of one host that share no memory.
//!
//! Each connection carries packets one way. A message is the length of its datagrams in two bytes,
//! followed by the datagrams, as with `UDP_SEGMENT`. The sender may be any user.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags, sockopt};
use softverbs_roce::IpUdpHeader;

use super::send_batch::MAX_SEGMENTS;
use super::socket::BUFFER_LEN;
use super::{DatagramBatch, Receive, ReceiveBuffer, Transmit};
use crate::credentials::Credentials;
use crate::socket::{self, LocalConnection};
use crate::{Fd, lock, poller};

/// The headers that every packet counts as having, for its ICRC and in captures. They do not depend on
/// either end's settings.
pub fn envelope() -> IpUdpHeader {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 4791));
    IpUdpHeader::new(address, address)
}

/// How much of the kernel's memory the unread packets of one [`Sender`] may take.
pub fn buffer_len() -> Result<usize> {
    let socket = Fd::open_low(socket::datagram)?;
    sockopt::set_socket_send_buffer_size(&socket, BUFFER_LEN)?;
    sockopt::socket_send_buffer_size(&socket)
}

/// The sending end of a connection. It never blocks: a batch that does not fit is lost.
#[derive(Debug)]
pub struct Sender(pub LocalConnection);

impl Sender {
    pub fn new(connection: LocalConnection) -> Result<Self> {
        sockopt::set_socket_send_buffer_size(&connection, BUFFER_LEN)?;
        Ok(Self(connection))
    }

    /// Whether several batches would still fit. The kernel says so while a quarter of the buffer at most
    /// is in use, and also once the peer has hung up.
    pub fn has_room(&self) -> bool {
        self.0.fd().with_number(|fd| {
            let mut polled = [PollFd::from_borrowed_fd(fd, PollFlags::OUT)];
            rustix::event::poll(&mut polled, Some(&Timespec::default())) != Ok(0)
        })
    }
}

impl Transmit for Sender {
    fn send(&self, _: &IpUdpHeader, bytes: &[u8], segment_len: usize) -> Result<()> {
        let segment_len = (segment_len as u16).to_le_bytes();
        let parts = [IoSlice::new(&segment_len), IoSlice::new(bytes)];
        let (control, flags) = (&mut Default::default(), SendFlags::NOSIGNAL);
        let sent = (self.0.fd()).with_number(|fd| rustix::net::sendmsg(fd, &parts, control, flags));
        sent.map(drop)
    }
}

/// The receiving ends of all connections. Its descriptor is readable while any of them is.
#[derive(Debug)]
pub struct Receiver {
    epoll: Fd,
    /// The key is also that in the epoll set. It is not the descriptor's number, which can change.
    connections: Mutex<BTreeMap<u64, Arc<LocalConnection>>>,
}

impl Receiver {
    pub fn new() -> Result<Self> {
        Ok(Self {
            epoll: Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            connections: Mutex::default(),
        })
    }

    /// Reads `connection` from now on, until its sender hangs up.
    pub fn add(&self, connection: Arc<LocalConnection>) -> Result<()> {
        let mut connections = lock(&self.connections);
        let key = connections.last_key_value().map_or(0, |(key, _)| key + 1);
        epoll::add(
            &self.epoll,
            &connection,
            EventData::new_u64(key),
            EventFlags::IN,
        )?;
        connections.insert(key, connection);
        Ok(())
    }

    /// How many connections it reads.
    pub fn count(&self) -> usize {
        lock(&self.connections).len()
    }

    /// Reads one message. A level-triggered epoll set reports its ready descriptors in turn, so no
    /// sender can crowd out the others.
    fn read(&self, buffer: &mut [u8]) -> Option<(usize, Credentials)> {
        let mut connections = lock(&self.connections);
        loop {
            let mut events = [libc::epoll_event { events: 0, u64: 0 }];
            let count = poller::epoll_wait(&self.epoll, &mut events, 0).ok()?;
            let key = events[..count].first()?.u64;
            let connection = connections.get(&key)?;
            // With no room for control messages, the kernel closes any descriptor that was sent.
            let flags = RecvFlags::DONTWAIT;
            match (connection.fd()).with_number(|fd| rustix::net::recv(fd, &mut *buffer, flags)) {
                Ok((len @ 1.., _)) => return Some((len, connection.credentials())),
                Err(Errno::AGAIN) => return None,
                Ok(_) | Err(_) => {
                    let _ = epoll::delete(&self.epoll, connection);
                    connections.remove(&key);
                }
            }
        }
    }
}

impl Receive for Receiver {
    fn receive<'a>(&self, buffer: &'a mut ReceiveBuffer) -> Option<DatagramBatch<'a>> {
        let (len, sender) = self.read(&mut buffer.0)?;
        let (segment_len, bytes) = buffer.0[..len]
            .split_first_chunk()
            .unwrap_or((&[0; 2], &[]));
        let segment_len = usize::from(u16::from_le_bytes(*segment_len));
        // A message that claims more datagrams than a batch can have counts as one malformed datagram.
        let is_batch = bytes.len() <= segment_len * MAX_SEGMENTS;
        Some(DatagramBatch {
            envelope: envelope(),
            bytes,
            segment_len: if is_batch { segment_len } else { bytes.len() },
            local_sender: Some(sender),
        })
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random;
    use crate::socket::{LocalListener, SocketName};

    fn connect(receiver: &Receiver) -> Sender {
        let name = SocketName::new(format_args!("test/{:x}", random()));
        let listener = LocalListener::bind(&name).unwrap();
        let sender = Sender::new(LocalConnection::to(&name).unwrap()).unwrap();
        let accepted = listener.accept().unwrap().unwrap();
        receiver.add(Arc::new(accepted)).unwrap();
        sender
    }

    /// The lengths of the datagrams in the next batch.
    fn next(receiver: &Receiver) -> Option<Vec<usize>> {
        let buffer = &mut ReceiveBuffer::default();
        let datagrams = receiver.receive(buffer)?.datagrams();
        Some(datagrams.map(|(_, datagram)| datagram.len()).collect())
    }

    #[test]
    fn senders_take_turns_and_their_batches_outlive_them() {
        let receiver = Receiver::new().unwrap();
        for (sender, len) in [(connect(&receiver), 10), (connect(&receiver), 20)] {
            (0..2).for_each(|_| sender.send(&envelope(), &[0; 25], len).unwrap());
        }
        let batches = Vec::from_iter(std::iter::from_fn(|| next(&receiver)));
        assert_eq!(
            batches,
            [&[10, 10, 5][..], &[20, 5], &[10, 10, 5], &[20, 5]]
        );
        assert_eq!(receiver.count(), 0);
    }

    #[test]
    fn a_message_that_is_no_batch_is_one_datagram() {
        let receiver = Receiver::new().unwrap();
        let sender = connect(&receiver);
        for segment_len in [0, 1] {
            sender.send(&envelope(), &[0; 999], segment_len).unwrap();
            assert_eq!(next(&receiver), Some(vec![999]));
        }
        sender.0.send(&[7], &[]).unwrap();
        assert_eq!(next(&receiver), Some(vec![0]));
    }

    #[test]
    fn a_sender_that_nobody_reads_does_not_block() {
        let receiver = Receiver::new().unwrap();
        let sender = connect(&receiver);
        let refusal = std::iter::repeat_with(|| sender.send(&envelope(), &[0; 60_000], 1000));
        assert_eq!(refusal.filter_map(Result::err).next(), Some(Errno::AGAIN));
    }
}
