//! A device's CM event channel, and the CM ids on it.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Weak};

use crate::api::monitor::{ObjectMap, set_nonblocking};
use crate::api::sys::{Cm, Context, Owned, check_status, text};
use crate::api::{Error, Result};
use softverbs_abi::*;
use softverbs_capi::linked::sockaddr;

/// The owner of a CM id, which receives its events.
pub trait CmHandler: Send + Sync {
    /// Runs on the monitor thread.
    fn handle(&self, event: CmEvent);
}

/// A copy of an event that has been acknowledged.
pub struct CmEvent {
    pub kind: u32,
    pub status: c_int,
    pub private_data: Vec<u8>,
    /// The responder resources and the initiator depth that suit the peer.
    pub read_depths: (u8, u8),
    /// The new id that a connection request brings.
    pub child: Option<CmId>,
}

pub struct CmChannel {
    raw: NonNull<rdma_event_channel>,
    cm: &'static Cm,
    handlers: ObjectMap<dyn CmHandler>,
    context: Arc<Context>,
}

// SAFETY: a librdmacm event channel is not tied to a thread, and its calls are thread-safe.
unsafe impl Send for CmChannel {}
// SAFETY: as above.
unsafe impl Sync for CmChannel {}

impl CmChannel {
    pub fn open(context: &Arc<Context>) -> Result<Arc<Self>> {
        let channel = Arc::new(Self {
            cm: context.verbs.cm()?,
            raw: context.new_cm_channel()?,
            handlers: ObjectMap::new(),
            context: Arc::clone(context),
        });
        set_nonblocking(channel.fd())?;
        Ok(channel)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed, and the result borrows the
        // channel.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }

    /// Tells the owner of every id that the device has failed. The CM itself tells only the ids that
    /// are bound to the device, and only if the device is removed.
    pub fn report_device_failure(&self) {
        for handler in self.handlers.all() {
            handler.handle(CmEvent {
                kind: RDMA_CM_EVENT_DEVICE_REMOVAL,
                status: 0,
                private_data: Vec::new(),
                read_depths: (0, 0),
                child: None,
            });
        }
    }

    /// Passes the next event to the owner of its id. Returns false if none could be read.
    pub fn take_event(self: &Arc<Self>) -> bool {
        let mut raw = null_mut();
        // SAFETY: the channel is live. The event and its private data are copied before the
        // acknowledgement. The id of a connection request is new, so nothing else owns it.
        let (handler, event) = unsafe {
            if (self.cm.rdma_get_cm_event)(self.raw.as_ptr(), &mut raw) != 0 {
                return false;
            }
            let rdma_cm_event {
                id,
                listen_id,
                event: kind,
                status,
                param,
            } = *raw;
            let is_request = kind == RDMA_CM_EVENT_CONNECT_REQUEST;
            let handler = self.handlers.find(if is_request { listen_id } else { id });
            let private_data = match param.conn.private_data.cast::<u8>() {
                data if data.is_null() => Vec::new(),
                data => std::slice::from_raw_parts(data, param.conn.private_data_len.into()).into(),
            };
            (self.cm.rdma_ack_cm_event)(raw);
            let child = NonNull::new(id).filter(|_| is_request);
            let event = CmEvent {
                kind,
                status,
                private_data,
                read_depths: (param.conn.responder_resources, param.conn.initiator_depth),
                child: child
                    .map(|id| CmId(Owned::new(id, self.cm.rdma_destroy_id, Arc::clone(self)))),
            };
            (handler, event)
        };
        if let Some(handler) = handler {
            handler.handle(event);
        }
        true
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        // SAFETY: the channel is live. Each id holds it, so all ids have been destroyed.
        unsafe { (self.cm.rdma_destroy_event_channel)(self.raw.as_ptr()) };
    }
}

/// A CM id in the TCP port space. Dropping the id of an unanswered connection request rejects the
/// request.
pub struct CmId(Owned<rdma_cm_id, Arc<CmChannel>>);

impl CmId {
    pub fn new(channel: Arc<CmChannel>) -> Result<Self> {
        let (cm, mut id) = (channel.cm, null_mut());
        // SAFETY: the channel is live, and the new id holds it. A successful call has stored a
        // non-null id.
        unsafe {
            let created =
                (cm.rdma_create_id)(channel.raw.as_ptr(), &mut id, null_mut(), RDMA_PS_TCP);
            check_status("rdma_create_id", created)?;
            Ok(Self(Owned::new(
                NonNull::new_unchecked(id),
                cm.rdma_destroy_id,
                channel,
            )))
        }
    }

    pub fn as_ptr(&self) -> *mut rdma_cm_id {
        self.0.as_ptr()
    }

    pub fn cm(&self) -> &'static Cm {
        self.0.parents().cm
    }

    pub fn set_handler(&self, handler: Weak<dyn CmHandler>) {
        self.0.parents().handlers.add(self.as_ptr(), handler);
    }

    /// Returns the local address and the peer's. No call or event that sets them may be in
    /// progress.
    pub fn addresses(&self) -> [Option<SocketAddr>; 2] {
        // SAFETY: the id is live, and both members are `sockaddr_storage`, which fits any address.
        unsafe {
            let addresses = &(*self.as_ptr()).route.addr;
            [&addresses.src_storage, &addresses.dst_storage]
                .map(|address| sockaddr::read(std::ptr::from_ref(address).cast()).ok())
        }
    }

    /// Returns an error if the id's address has bound it to another device. The condition of
    /// [`CmId::addresses`] applies.
    pub fn check_device(&self) -> Result<()> {
        // SAFETY: the id is live, and so is its context, if it has one.
        let name = unsafe {
            (*self.as_ptr())
                .verbs
                .as_ref()
                .map(|verbs| text(&(*verbs.device).name))
        };
        match name.is_none_or(|name| name == self.0.parents().context.name) {
            true => Ok(()),
            false => Err(Error::invalid(
                "the address",
                "is reached through another device",
            )),
        }
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        Error::check("private_data", private_data.len(), 148)?;
        let (data, len) = (private_data.as_ptr().cast(), private_data.len() as u8);
        // SAFETY: the id is live, and `data` has `len` bytes.
        check_status("rdma_reject", unsafe {
            (self.cm().rdma_reject)(self.as_ptr(), data, len)
        })
    }
}
