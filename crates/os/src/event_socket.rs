//! The descriptor behind an event channel: a datagram socket that holds one token for each event.
//!
//! Like the kernel's event files, it works with `poll` and `epoll`, obeys the program's `O_NONBLOCK`,
//! and can be interrupted by signals. It has an abstract name, so a peer can wake a sleeping program
//! with one system call, without a descriptor for the channel and without our threads.

use std::os::fd::{AsRawFd, RawFd};

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rustix::fs::OFlags;
use rustix::net::{RecvFlags, SendFlags};

use super::rseq::Permit;
use super::socket::{self, SocketName};
use super::{Doing, Fd, random};
use softverbs_model::Result;

/// The index of the queue that has an event. It is only a hint, because any process can send a token.
pub type Token = u32;

#[derive(Debug)]
pub struct EventSocket {
    socket: Fd,
    number: u64,
}

fn name(number: u64) -> SocketName {
    SocketName::new(format_args!("bell/{number:016x}"))
}

/// Sends `token` from `socket` to the event socket with this `number`. Fails if the sender's or the
/// receiver's queue is full.
pub fn notify(socket: &Fd, number: u64, token: Token) -> bool {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let (token, name) = (token.to_ne_bytes(), name(number));
    (socket.with_number(|fd| rustix::net::sendto(fd, &token, flags, name.address()))).is_ok()
}

/// A `struct sockaddr_un` in shared memory. Another process can overwrite it, to cancel the
/// notification of a thread that was stopped just before its `sendto`.
#[derive(zerocopy::FromBytes)]
#[repr(C)]
pub struct RevocableAddress([AtomicU64; 5]);

impl RevocableAddress {
    /// As [`notify`], unless `permit` or the address is revoked first.
    pub fn notify(&self, socket: &Fd, number: u64, token: Token, permit: Permit<'_>) -> bool {
        let (name, mut bytes) = (name(number), [[0; 8]; 5]);
        let path = name
            .address()
            .abstract_name()
            .expect("an event socket's name is abstract");
        let flat = bytes.as_flattened_mut();
        flat[..2].copy_from_slice(&(libc::AF_UNIX as u16).to_ne_bytes());
        flat[3..][..path.len()].copy_from_slice(path);
        for (word, bytes) in self.0.iter().zip(bytes) {
            word.store(u64::from_ne_bytes(bytes), Relaxed);
        }
        fence(SeqCst);
        let (flags, len) = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL, 3 + path.len());
        // SAFETY: the kernel reads the token and the address, which have these lengths.
        let send = |fd: RawFd| unsafe {
            libc::syscall(libc::SYS_sendto, fd, &token, 4usize, flags, self, len)
        };
        socket.with_number(|fd| permit.is_valid() && send(fd.as_raw_fd()) == 4)
    }

    /// Sets an address family that `sendto` refuses.
    pub fn revoke(&self) {
        self.0[0].store(u64::MAX, SeqCst);
    }
}

impl EventSocket {
    pub fn new() -> Result<Self> {
        let number = random() | 1;
        let socket = Fd::open_visible(socket::datagram).doing("open an event descriptor")?;
        rustix::net::bind(&socket, name(number).address()).doing("name an event descriptor")?;
        Ok(Self { socket, number })
    }

    /// The number by which a peer can [`notify`] this socket. It is never 0.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Whether the descriptor lacks `O_NONBLOCK`.
    pub fn may_block(&self) -> bool {
        rustix::fs::fcntl_getfl(&self.socket).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
    }

    /// Adds a token. Fails if the socket's queue, which holds some hundreds, is full.
    #[must_use]
    pub fn notify(&self, token: Token) -> bool {
        notify(&self.socket, self.number, token)
    }

    /// Removes the oldest token, without waiting.
    pub fn take(&self) -> Option<Token> {
        let mut bytes = [0; 4];
        rustix::net::recv(&self.socket, &mut bytes, RecvFlags::DONTWAIT).ok()?;
        Some(Token::from_ne_bytes(bytes))
    }
}
