//! The connections whose receive completions may be in a CQ while their acknowledgement has not left.
//!
//! A program may end as soon as it has polled a message. One acknowledgement serves several batches
//! of packets, so a thread that polls while another reads the socket first sends those that are owed.

use std::sync::atomic::Ordering::Release;
use std::sync::{Mutex, Weak};

use softverbs_os::lock;

use super::connection::Connection;
use crate::link::Links;

/// A connection joins before it completes a receive, and leaves after it has sent the acknowledgement.
/// It does both under its own lock.
#[derive(Debug, Default)]
pub(super) struct PendingAcks {
    connections: Mutex<Vec<Weak<Connection>>>,
}

impl PendingAcks {
    pub fn add(&self, links: &Links, connection: &Weak<Connection>) {
        let mut connections = lock(&self.connections);
        connections.push(connection.clone());
        links.device.link_hooks.owes_acks.store(true, Release);
    }

    pub fn remove(&self, links: &Links, connection: &Weak<Connection>) {
        let mut connections = lock(&self.connections);
        connections.retain(|other| !other.ptr_eq(connection));
        links
            .device
            .link_hooks
            .owes_acks
            .store(!connections.is_empty(), Release);
    }

    #[cold]
    pub fn send(&self, links: &Links) {
        let connections = lock(&self.connections).clone();
        for connection in connections.iter().filter_map(Weak::upgrade) {
            connection.acknowledge_receives(links);
        }
    }
}
