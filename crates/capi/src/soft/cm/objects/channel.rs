//! The object behind a program's `rdma_event_channel` pointer.
//!
//! These pointers are looked up, because programs destroy a channel while another thread waits on it.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use super::device::CmaDevice;
use crate::support::per_process::PerProcess;
use softverbs_abi::rdma_event_channel;
use softverbs_device::cm::Channel;
use softverbs_model::{Error, Result};

static CHANNELS: PerProcess<Mutex<ChannelTable>> = PerProcess::new();

/// A process's open channels, by address.
#[derive(Default)]
struct ChannelTable {
    open: BTreeMap<usize, Arc<CmaChannel>>,
    count: u64,
}

#[repr(C)]
pub struct CmaChannel {
    public: rdma_event_channel,
    pub channel: Channel,
    pub cma_device: Arc<CmaDevice>,
    /// Distinguishes this channel from a later one at the same address.
    serial: u64,
}

impl CmaChannel {
    /// Creates a channel whose ids are on the given device. It lasts until it is [closed](Self::close).
    pub fn open(cma_device: Arc<CmaDevice>) -> Result<Arc<Self>> {
        let channel = Channel::new(&cma_device.manager)?;
        let channels = &mut *CHANNELS.lock();
        channels.count += 1;
        let new = Arc::new(Self {
            public: rdma_event_channel { fd: channel.fd() },
            channel,
            cma_device,
            serial: channels.count,
        });
        channels.open.insert(new.to_c().addr(), Arc::clone(&new));
        Ok(new)
    }

    pub fn close(&self) {
        CHANNELS.lock().open.remove(&self.to_c().addr());
    }

    /// The open channel at `pointer`.
    pub fn find(pointer: *mut rdma_event_channel) -> Result<Arc<Self>> {
        if pointer.is_null() {
            return Err(Error::Null("the event channel"));
        }

        if let Some(channel) = CHANNELS.lock().open.get(&pointer.addr()) {
            return Ok(Arc::clone(channel));
        }
        let has = |old: &ChannelTable| old.open.contains_key(&pointer.addr());
        Err(CHANNELS.why_missing("event channel", has))
    }

    /// Like [`Self::find`], but gives `None` for a null pointer, which asks for a synchronous id.
    pub fn optional(pointer: *mut rdma_event_channel) -> Result<Option<Arc<Self>>> {
        (!pointer.is_null())
            .then(|| Self::find(pointer))
            .transpose()
    }

    pub fn to_c(&self) -> *mut rdma_event_channel {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    pub fn wait_target(&self) -> WaitTarget {
        WaitTarget {
            fd: self.channel.fd(),
            may_block: self.channel.may_block(),
            address: self.to_c().addr(),
            serial: self.serial,
        }
    }
}

/// What a waiting thread knows of its channel. Nothing in it needs dropping, so the thread can be
/// cancelled.
#[derive(Clone, Copy)]
pub struct WaitTarget {
    pub fd: RawFd,
    pub may_block: bool,
    address: usize,
    serial: u64,
}

impl WaitTarget {
    pub fn is_open(self) -> bool {
        let channels = CHANNELS.lock();
        (channels.open.get(&self.address)).is_some_and(|channel| channel.serial == self.serial)
    }
}

/// The channel of a synchronous id, which is closed with it.
pub struct SyncChannel(Arc<CmaChannel>);

impl SyncChannel {
    pub fn open(cma_device: Arc<CmaDevice>) -> Result<Self> {
        CmaChannel::open(cma_device).map(Self)
    }
}

impl std::ops::Deref for SyncChannel {
    type Target = CmaChannel;

    fn deref(&self) -> &CmaChannel {
        &self.0
    }
}

impl Drop for SyncChannel {
    fn drop(&mut self) {
        self.0.close();
    }
}
