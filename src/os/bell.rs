//! The descriptor behind an event channel: a datagram socket that holds one token for each event.
//!
//! It works with `poll` and `epoll`, obeys the program's `O_NONBLOCK`, and is interrupted by signals,
//! as a kernel's event file is. And since it has a name, a peer wakes a sleeper with one system call,
//! no descriptor of its own, and no help from our threads.

use std::os::fd::{AsRawFd, RawFd};

use rustix::fs::OFlags;
use rustix::net::{RecvFlags, SendFlags};

use super::socket::{self, Name};
use super::{Doing, Fd, random};
use crate::model::Result;

/// Says where to look. It is only a hint: anyone can send one.
pub type Token = u32;

#[derive(Debug)]
pub struct Bell {
    socket: Fd,
    number: u64,
}

fn name(number: u64) -> Name {
    Name::new(format_args!("bell/{number:016x}"))
}

/// Sends `token` from `socket` to the bell `number`. Fails if either has too many unread.
pub fn ring(socket: &Fd, number: u64, token: Token) -> bool {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendto(socket, &token.to_ne_bytes(), flags, name(number).address()).is_ok()
}

impl Bell {
    pub fn new() -> Result<Self> {
        let number = random() | 1;
        let socket = Fd::open_low(socket::datagram).doing("open an event descriptor")?;
        rustix::net::bind(&socket, name(number).address()).doing("name an event descriptor")?;
        Ok(Self { socket, number })
    }

    /// What a peer needs to [`ring`] it. It is never 0.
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

    /// Adds a token, unless some hundreds are unread.
    #[must_use]
    pub fn ring(&self, token: Token) -> bool {
        ring(&self.socket, self.number, token)
    }

    /// Removes the oldest token, without waiting.
    pub fn take(&self) -> Option<Token> {
        let mut bytes = [0; 4];
        rustix::net::recv(&self.socket, &mut bytes, RecvFlags::DONTWAIT).ok()?;
        Some(Token::from_ne_bytes(bytes))
    }
}
