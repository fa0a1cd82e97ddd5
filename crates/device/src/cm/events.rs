//! Event channels, and what they report.

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use softverbs_model::{AddressVector, Qpn, Result};
use softverbs_os::lock;
use softverbs_roce::cm::{RejectReason, SidrStatus};

use super::id::{Ends, Id, IdStage, IdState, Ownership};
use super::terms::Offer;
use super::{IdKey, Manager};
use crate::runtime::events::{EventQueue, EventSource};

/// Where to send datagrams.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub address: AddressVector,
    pub qpn: Qpn,
    pub qkey: u32,
}

/// Something that happened to an id. Byte vectors are the peer's private data.
#[derive(Debug)]
pub enum Event {
    AddressResolved,
    /// The destination is not reached through the device's interface.
    NoDevice,
    RouteResolved,
    /// A peer wants a connection, or asks for a datagram service.
    Request(Offer),
    /// The peer has accepted. Our QP must now be made ready, and the connection established.
    Response(Offer),
    Established,
    Rejected(RejectReason, Vec<u8>),
    TimedOut,
    Disconnected {
        timed_out: bool,
    },
    TimeWaitOver,
    DeviceRemoved,
    Found(Target, Vec<u8>),
    NotFound(SidrStatus, Vec<u8>),
    Joined(IpAddr, Target),
    Posted {
        kind: u32,
        status: i32,
        argument: u64,
    },
}

pub(super) struct Queued {
    pub(super) owner: IdKey,
    /// The id that came with a request.
    pub(super) child: Option<IdKey>,
    pub(super) event: Event,
}

pub(super) type Queue = EventQueue<Queued>;

impl IdState {
    /// Queues an event for this entry, whose key is `key`.
    pub(super) fn report(&self, key: IdKey, event: Event) {
        if self.ownership == Ownership::Owned {
            self.queue.push(
                key.0,
                Queued {
                    owner: key,
                    child: None,
                    event,
                },
            );
        }
    }
}

/// An event that has left its channel.
pub struct Delivery {
    pub event: Event,
    /// The tag of the id that it happened to. For a request, that is the listener.
    pub tag: usize,
    /// That id's addresses.
    pub ends: Ends,
    /// The new id of a request.
    pub child: Option<Id>,
    pub receipt: Receipt,
}

/// Keeps an id from being destroyed. Dropping it acknowledges the event.
pub struct Receipt(Arc<EventSource>);

impl Drop for Receipt {
    fn drop(&mut self) {
        self.0.acknowledge(1);
    }
}

/// A queue of events behind a descriptor. Dropping it closes the ids that still use it.
pub struct Channel {
    pub(super) manager: Arc<Manager>,
    pub(super) queue: Arc<Queue>,
}

impl Channel {
    pub fn new(manager: &Arc<Manager>) -> Result<Self> {
        Ok(Self {
            manager: manager.clone(),
            queue: Arc::new(Queue::new()?),
        })
    }

    /// Readable while an event waits.
    pub fn fd(&self) -> RawFd {
        self.queue.fd()
    }

    /// Whether the program has left its descriptor without `O_NONBLOCK`.
    pub fn may_block(&self) -> bool {
        self.queue.may_block()
    }

    /// The oldest event, if there is one.
    pub fn take(&self) -> Option<Delivery> {
        // Under the lock, so that an event is either dropped with its id or waited for.
        let mut state = lock(&self.manager.state);
        let Queued {
            owner,
            child,
            event,
        } = self.queue.pop()?;
        let entry = state
            .ids
            .get_mut(&owner)
            .expect("an id's events are dropped with it");
        let receipt = entry
            .source
            .hand_out()
            .then(|| Receipt(entry.source.clone()))?;
        if let (Some(_), IdStage::Listening(room)) = (child, &mut entry.stage) {
            *room += 1;
        }
        let (tag, ends) = (entry.source.tag(), entry.ends());
        let child = child.and_then(|key| {
            let entry = state.ids.get_mut(&key)?;
            entry.ownership = Ownership::Offered;
            Some(Id {
                manager: self.manager.clone(),
                key,
                source: entry.source.clone(),
            })
        });
        self.manager.publish(&mut state);
        Some(Delivery {
            event,
            tag,
            ends,
            child,
            receipt,
        })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if Arc::strong_count(&self.queue) == 1 {
            return;
        }
        self.manager.step(|state, now| {
            let users = state
                .ids
                .iter()
                .filter(|(_, entry)| Arc::ptr_eq(&entry.queue, &self.queue));
            let keys: Vec<IdKey> = users.map(|(&key, _)| key).collect();
            for key in keys {
                state.close(key, now);
            }
        });
    }
}
