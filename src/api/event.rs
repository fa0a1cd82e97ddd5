//! Asynchronous events.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::watch::{Deadline, Watch};
use super::{Device, ObjectId, Result};
use softverbs_abi::*;

/// An asynchronous event of a device or of one of its objects.
///
/// The event is already acknowledged, so holding it does not delay the destruction of any object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// The object that it happened to.
    pub subject: Subject,
}

/// What an [`Event`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Subject {
    /// The whole device.
    Device,
    /// The port with this number.
    Port(u8),
    /// The queue pair with this [id](crate::QueuePair::id).
    QueuePair(ObjectId),
    /// The completion queue with this [id](crate::CompletionQueue::id).
    CompletionQueue(ObjectId),
    /// The shared receive queue with this [id](crate::SharedReceiveQueue::id).
    SharedReceiveQueue(ObjectId),
}

/// Which member of the `element` union of an `ibv_async_event` is valid.
pub(super) enum Element {
    Object,
    Port,
    Nothing,
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $number:ident in $element:ident,)*) => {
        /// What an [`Event`] reports.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum EventKind {
            $($(#[$doc])* #[doc = concat!("\n\n`", stringify!($number), "`")] $kind,)*
            /// An event that this release has no name for.
            #[non_exhaustive]
            Other {
                /// The value of `enum ibv_event_type`.
                number: u32,
            },
        }

        impl EventKind {
            pub(super) fn from_c(number: u32) -> (Self, Element) {
                match number {
                    $($number => (Self::$kind, Element::$element),)*
                    _ => (Self::Other { number }, Element::Nothing),
                }
            }
        }
    };
}

kinds! {
    /// A completion queue has failed.
    CompletionQueueError = IBV_EVENT_CQ_ERR in Object,
    /// A queue pair has failed, for a reason that no completion could carry.
    QueuePairFatal = IBV_EVENT_QP_FATAL in Object,
    /// The peer made an invalid request, and the queue pair has failed.
    RequestError = IBV_EVENT_QP_REQ_ERR in Object,
    /// The peer violated a region's access rights, and the queue pair has failed.
    AccessError = IBV_EVENT_QP_ACCESS_ERR in Object,
    /// A queue pair got its first packet before it was ready to send.
    Established = IBV_EVENT_COMM_EST in Object,
    /// A failed queue pair will take no more receives from its shared receive queue.
    LastReceive = IBV_EVENT_QP_LAST_WQE_REACHED in Object,
    /// A shared receive queue has failed.
    SharedReceiveQueueError = IBV_EVENT_SRQ_ERR in Object,
    /// A shared receive queue holds fewer receives than its limit.
    LimitReached = IBV_EVENT_SRQ_LIMIT_REACHED in Object,
    /// A port has come up.
    PortActive = IBV_EVENT_PORT_ACTIVE in Port,
    /// A port has gone down.
    PortError = IBV_EVENT_PORT_ERR in Port,
    /// A port has a new LID.
    LidChange = IBV_EVENT_LID_CHANGE in Port,
    /// A port's GID table has changed.
    GidChange = IBV_EVENT_GID_CHANGE in Port,
    /// A port's partition table has changed.
    PartitionChange = IBV_EVENT_PKEY_CHANGE in Port,
    /// A port has a new subnet manager.
    SubnetManagerChange = IBV_EVENT_SM_CHANGE in Port,
    /// The subnet manager asks its clients to register again.
    ClientReregister = IBV_EVENT_CLIENT_REREGISTER in Port,
    /// The device has failed.
    DeviceFatal = IBV_EVENT_DEVICE_FATAL in Nothing,
}

pub(super) type EventQueue = Watch<VecDeque<Event>>;

/// The events of a device since [`Device::events`] was called.
///
/// Each `Events` gets its own copy of every event, and queues it until it is taken.
pub struct Events {
    pub(super) queue: Arc<EventQueue>,
    pub(super) device: Device,
}

impl Events {
    /// Returns the next event, if one is queued.
    pub fn poll(&self) -> Option<Event> {
        self.queue.lock().pop_front()
    }

    /// Sleeps until the next event.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Event> {
        self.queue
            .wait(Deadline::after(timeout), VecDeque::pop_front)
    }

    /// Waits for the next event. If it is cancelled, no event is lost.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&self) -> Result<Event> {
        Ok(self.queue.wait_async(VecDeque::pop_front).await)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Events").field(&self.device).finish()
    }
}
