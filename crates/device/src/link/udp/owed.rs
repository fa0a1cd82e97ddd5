//! The connections whose receive completions may be in a CQ while their acknowledgement has not left.
//!
//! A program may end as soon as it has polled a message. One acknowledgement serves several batches
//! of packets, so a thread that polls while another reads the socket first sends those that are owed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, Weak};

use softverbs_os::lock;

use super::connection::Connection;
use crate::process::Device;

/// A connection joins before it completes a receive, and leaves after it has sent the acknowledgement.
/// It does both under its own lock.
#[derive(Debug, Default)]
pub(super) struct Owed {
    connections: Mutex<Vec<Weak<Connection>>>,
    is_any: AtomicBool,
}

impl Owed {
    pub fn add(&self, connection: &Weak<Connection>) {
        let mut connections = lock(&self.connections);
        connections.push(connection.clone());
        self.is_any.store(true, Release);
    }

    pub fn remove(&self, connection: &Weak<Connection>) {
        let mut connections = lock(&self.connections);
        connections.retain(|other| !other.ptr_eq(connection));
        self.is_any.store(!connections.is_empty(), Release);
    }

    #[inline]
    pub fn is_any(&self) -> bool {
        self.is_any.load(Acquire)
    }

    #[cold]
    pub fn send(&self, device: &Device) {
        let connections = lock(&self.connections).clone();
        for connection in connections.iter().filter_map(Weak::upgrade) {
            connection.acknowledge_receives(device);
        }
    }
}
