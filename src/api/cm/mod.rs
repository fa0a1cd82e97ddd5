//! Connecting by address, through the connection manager.
//!
//! A CM id never owns its QP, and only supplies its attributes (`rdma_init_qp_attr`). The QP
//! therefore lives on the program's own context, and can be created and given receives before it
//! has a peer.

mod channel;
mod connection;
mod listener;

use std::net::{SocketAddr, ToSocketAddrs};

pub use channel::CmChannel;
pub use connection::CmConnection;
pub use listener::{ConnectRequest, Listener};

use super::{Error, Result};

/// Tries each address that `address` resolves to. Returns the first success or the last error.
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
