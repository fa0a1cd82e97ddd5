//! Pools of buffers, and waiting for a buffer to return.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::{Buffer, MAX_SGE_LEN, Registration};
use crate::api::wait_list::WaitList;
use crate::api::{Error, ProtectionDomain, RegisterError, Result};
use softverbs_model::Access;
use softverbs_os::lock;

/// The buffers that this crate allocates start on cache line boundaries, so that no two share a line.
const ALIGNMENT: usize = 64;

/// Buffers of one size, in one registration. A buffer that is dropped comes back to it.
///
/// A clone refers to the same pool. The memory is freed when the pool and all its buffers are gone.
#[derive(Clone)]
pub struct Pool(Arc<PoolInner>);

struct PoolInner {
    registration: Registration,
    capacity: usize,
    /// The distance from the start of one buffer to that of the next.
    stride: usize,
    free: Mutex<FreeList>,
}

struct FreeList {
    offsets: Vec<usize>,
    /// How many bytes have come back of each split buffer, by the offset of the whole buffer.
    returned: HashMap<usize, usize>,
    waiting: Vec<Weak<dyn PoolWaiter>>,
    tasks: WaitList,
}

/// An object that wants to know when an empty pool has a buffer again.
pub trait PoolWaiter: Send + Sync {
    /// Called once, with no lock held, after a buffer has returned to the pool.
    fn on_buffer_returned(self: Arc<Self>);
}

impl Pool {
    pub(in crate::api) fn new(
        pd: &ProtectionDomain,
        count: usize,
        capacity: usize,
    ) -> Result<Self> {
        Error::check_positive("capacity", capacity, MAX_SGE_LEN)?;
        let stride = capacity.next_multiple_of(ALIGNMENT);
        Error::check_positive("count", count, isize::MAX as usize / stride)?;
        let registration = Registration::new(pd, count * stride, Access::empty())?;
        Ok(Self::divide(registration, capacity, stride))
    }

    pub(in crate::api) fn register<T: AsMut<[u8]> + Send + 'static>(
        pd: &ProtectionDomain,
        mut owner: T,
        capacity: usize,
    ) -> Result<Self, RegisterError<T>> {
        let most = owner.as_mut().len().min(MAX_SGE_LEN);
        if let Err(error) = Error::check_positive("capacity", capacity, most) {
            return Err(RegisterError::new(error, owner));
        }
        let registration = Registration::writable(pd, owner, Access::empty())?;
        Ok(Self::divide(registration, capacity, capacity))
    }

    /// Returns one full buffer that spans `registration`. No other handle of its pool exists.
    pub(super) fn one_buffer(registration: Registration) -> Buffer {
        let len = registration.len;
        let pool = Self::divide(registration, len, len);
        let mut buffer = pool.take().expect("a new pool is full");
        buffer.set_len(len);
        buffer
    }

    fn divide(registration: Registration, capacity: usize, stride: usize) -> Self {
        let indexes = (0..registration.len / stride).rev();
        Self(Arc::new(PoolInner {
            free: Mutex::new(FreeList {
                offsets: indexes.map(|index| index * stride).collect(),
                returned: HashMap::new(),
                waiting: Vec::new(),
                tasks: WaitList::default(),
            }),
            registration,
            capacity,
            stride,
        }))
    }

    /// Takes an empty buffer, unless all are in use.
    #[must_use = "a buffer that is dropped goes back at once"]
    pub fn take(&self) -> Option<Buffer> {
        let offset = lock(&self.0.free).offsets.pop()?;
        Some(self.buffer_at(offset))
    }

    /// Takes an empty buffer, and waits while all are in use. Tasks are served in the order in which
    /// they began to wait. If it is cancelled, no buffer is lost.
    #[cfg(feature = "tokio")]
    pub async fn take_async(&self) -> Buffer {
        use crate::api::wait_list::ListEntry;
        use std::task::Poll;

        /// Passes the turn of a cancelled task on.
        struct Wait<'a>(&'a Pool, ListEntry);

        impl Drop for Wait<'_> {
            fn drop(&mut self) {
                let mut free = lock(&self.0.0.free);
                let _waker = free.tasks.leave(&mut self.1);
                self.0.wake_tasks(free);
            }
        }

        tokio::task::coop::consume_budget().await;
        let mut wait = Wait(self, ListEntry::default());
        std::future::poll_fn(|task| {
            let mut free = lock(&self.0.free);
            let is_turn = free.tasks.is_turn(&wait.1, free.offsets.len());
            let offset = free.offsets.pop_if(|_| is_turn);
            // Dropping a waker can drop a task and its buffers, so the lock is released first.
            let _waker = match offset {
                Some(_) => free.tasks.leave(&mut wait.1),
                None => free.tasks.join(&mut wait.1).replace(task.waker().clone()),
            };
            drop(free);
            offset.map_or(Poll::Pending, |offset| Poll::Ready(self.buffer_at(offset)))
        })
        .await
    }

    /// Takes buffers until there are none.
    pub fn drain(&self) -> impl Iterator<Item = Buffer> + use<> {
        let pool = self.clone();
        std::iter::from_fn(move || pool.take()).fuse()
    }

    /// How many buffers are not in use.
    pub fn available(&self) -> usize {
        lock(&self.0.free).offsets.len()
    }

    /// Deregisters the memory, and returns the value that was
    /// [registered](ProtectionDomain::register_pool).
    ///
    /// It returns the pool instead while a clone or a buffer of it exists, if that value is no `T`,
    /// or if the device refuses to deregister.
    pub fn into_owner<T: 'static>(self) -> Result<T, Self> {
        let inner = Arc::try_unwrap(self.0).map_err(Self)?;
        inner.registration.into_owner().map_err(|registration| {
            Self(Arc::new(PoolInner {
                registration,
                ..inner
            }))
        })
    }

    /// Like [`Pool::take`]. If the pool is empty, `waiter` is called once when a buffer returns.
    pub(in crate::api) fn take_or_wait(&self, waiter: &Weak<dyn PoolWaiter>) -> Option<Buffer> {
        let mut free = lock(&self.0.free);
        let offset = free.offsets.pop();
        if offset.is_none() && !free.waiting.iter().any(|other| other.ptr_eq(waiter)) {
            free.waiting.push(waiter.clone());
        }
        offset.map(|offset| self.buffer_at(offset))
    }

    pub(in crate::api) fn pd(&self) -> &ProtectionDomain {
        self.0.registration.pd()
    }

    #[inline]
    pub(super) fn registration(&self) -> &Registration {
        &self.0.registration
    }

    /// Identifies the whole buffer that the byte at `offset` belongs to.
    pub(super) fn whole_buffer_at(&self, offset: usize) -> (*const (), usize) {
        (Arc::as_ptr(&self.0).cast(), offset - offset % self.0.stride)
    }

    /// Takes back `len` bytes at `offset`, which are a buffer or a part of one.
    pub(super) fn give_back(&self, mut offset: usize, len: usize) {
        if len == 0 {
            return;
        }
        let mut free = lock(&self.0.free);
        if len < self.0.capacity {
            (_, offset) = self.whole_buffer_at(offset);
            let returned = free.returned.remove(&offset).unwrap_or(0) + len;
            if returned < self.0.capacity {
                free.returned.insert(offset, returned);
                return;
            }
        }
        free.offsets.push(offset);
        // A waiter may leave the buffer in the pool, and then the next waiter is called.
        while !free.offsets.is_empty()
            && let Some(waiter) = free.waiting.pop()
        {
            drop(free);
            if let Some(waiter) = waiter.upgrade() {
                waiter.on_buffer_returned();
            }
            free = lock(&self.0.free);
        }
        self.wake_tasks(free);
    }

    /// Wakes the tasks whose turn it is, each with the lock released.
    fn wake_tasks<'a>(&'a self, mut free: MutexGuard<'a, FreeList>) {
        loop {
            let available = free.offsets.len();
            let Some(waker) = free.tasks.take_wakers(available).next() else {
                return;
            };
            drop(free);
            waker.wake();
            free = lock(&self.0.free);
        }
    }

    fn buffer_at(&self, offset: usize) -> Buffer {
        Buffer::new(self.clone(), offset, self.0.capacity)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("capacity", &self.0.capacity)
            .field("available", &self.available())
            .finish()
    }
}
