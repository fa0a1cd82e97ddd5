//! Connecting by address, through the connection manager.
//!
//! An id never owns its QP: it says which attributes the QP should get. So a QP is on the program's
//! own context, and is built, and given its receives, before it has a peer.

mod channel;
mod connection;
mod listener;

use std::net::{SocketAddr, ToSocketAddrs};

pub use channel::CmChannel;
pub use connection::CmConnection;
pub use listener::{ConnectRequest, Listener};

use super::{Error, Result};

/// Tries each of the addresses that `address` stands for, and gives the first success or the last
/// failure.
pub fn each_address<T>(
    address: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<T> {
    let mut outcome = Err(Error::invalid("the address", "stands for none"));
    for address in address
        .to_socket_addrs()
        .map_err(|error| Error::io("getaddrinfo", error))?
    {
        outcome = attempt(address);
        if matches!(outcome, Ok(_) | Err(Error::TimedOut)) {
            break;
        }
    }
    outcome
}
