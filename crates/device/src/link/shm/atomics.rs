//! Making atomic operations exclude each other across the host.
//!
//! Each takes a lock in the arena of the process that has the word. A page of a shared mapping may be
//! registered by other processes too, at other addresses. So an operation on one also takes a lock
//! that the whole host shares, which is picked by the word's place in its page.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use softverbs_model::{Access, DeliveryError, Key, QpnBlock};
use softverbs_os::host_file::HostFile;
use softverbs_os::log;

use super::PeerState;
use crate::arena::ProcessView;
use crate::arena::atomics::{AtomicLock, AtomicUser};
use crate::link::Links;

/// No page is smaller.
const PAGE: u64 = 4096;

type HostLocks = [AtomicLock; PAGE as usize / 8];

pub struct HostAtomics {
    /// Opened for the first operation on a shared page. `None` if it never can be.
    locks: OnceLock<Option<HostFile<HostLocks>>>,
    /// A cache: the hash of a registered page, with in its low bit whether that is shared.
    pages: [AtomicU64; 256],
}

impl Default for HostAtomics {
    fn default() -> Self {
        Self {
            locks: OnceLock::new(),
            pages: [const { AtomicU64::new(0) }; _],
        }
    }
}

impl Links {
    /// Runs `change` while no other atomic operation can touch the word at `address` of `view`, which is
    /// the process that has the block `target`. The pinned `key` covers the word.
    pub(super) fn with_word_locked(
        &self,
        view: &ProcessView<'_>,
        target: QpnBlock,
        key: Key,
        address: u64,
        change: impl FnOnce(),
    ) -> Result<(), DeliveryError> {
        let me = AtomicUser {
            holder: view.me.tag(),
            target,
            ticket: view.ticket.expect("a responder has a DMA slot"),
        };
        let take = |lock| {
            AtomicLock::take(lock, me, |user| self.has_ended(user)).ok_or(DeliveryError::Busy)
        };
        let locks = &view.header().atomics;
        let _in_process = take(&locks[(address / 8) as usize % locks.len()])?;
        let host_locks = self
            .may_be_shared(view, me, key, address)
            .then(|| self.host_locks());
        let _on_host = (host_locks
            .flatten()
            .map(|locks| take(&locks[(address % PAGE / 8) as usize])))
        .transpose()?;
        change();
        Ok(())
    }

    /// Whether the holder of a lock can change its word no more. One that is stopped is revoked.
    #[cold]
    fn has_ended(&self, user: AtomicUser) -> bool {
        self.device.identity.is_dead(user.holder)
            || match self
                .fabric
                .peer(user.target)
                .state_for(&self.device.identity)
            {
                PeerState::Here(view) => view.dma_use(user.ticket).is_none_or(|it| it.ends(&view)),
                PeerState::Gone(None) => true,
                PeerState::Awaited | PeerState::Unshared | PeerState::Gone(Some(_)) => false,
            }
    }

    fn may_be_shared(
        &self,
        view: &ProcessView<'_>,
        me: AtomicUser,
        key: Key,
        address: u64,
    ) -> bool {
        let Some((slot, region)) = view
            .key_slot(key)
            .and_then(|slot| Some((slot, slot.region()?)))
        else {
            return false;
        };
        // What we have moved to the page file was private, and is mapped by no other program.
        if slot.shared().contains(&address) {
            return false;
        }
        let page = (me.target.0, key.0, slot.generation(), address / PAGE);
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(page) & !1;
        let known = &self.host_atomics.pages[(hash >> 56) as usize];
        let cached = known.load(Relaxed);
        if cached & !1 == hash && !region.access.contains(Access::ON_DEMAND) {
            return cached & 1 == 1;
        }
        let is_shared = view.memory.is_shared(address);
        is_shared.inspect(|is_shared| known.store(hash | u64::from(*is_shared), Relaxed));
        is_shared.unwrap_or(true)
    }

    fn host_locks(&self) -> Option<&HostLocks> {
        let warn = |errno: &_| {
            let text = format_args!(
                "atomics on a shared mapping exclude only those through the same process: cannot make a file in /dev/shm or /tmp: {errno}"
            );
            self.device.log().warn(log::kind("host atomics"), text);
        };
        let locks = &self.host_atomics.locks;
        if locks.get().is_none() {
            match HostFile::open("atomics").inspect_err(warn) {
                Ok(file) => drop(locks.set(Some(file))),
                Err(Errno::ACCESS | Errno::NOENT | Errno::ROFS) => drop(locks.set(None)),
                // A shortage, as of descriptors, may end.
                Err(_) => {}
            }
        }
        locks.get()?.as_ref().map(|file| &*file.value)
    }
}
