//! A store that a requester asks the owner of the memory to make.
//!
//! Where `process_vm_writev` is refused, a requester writes through `/proc/self/mem`, which may store
//! a word twice. A program that clears a flag when it sees it would then see it again. So the owner's
//! engine stores the tail of each write, unless it is stopped.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use zerocopy::FromBytes;

use super::{pack, unpack};
use softverbs_model::{Access, Key, KeyKind, KeyUse, Qpn};
use softverbs_os::arena::LINE;
use softverbs_os::rseq::Permit;
use softverbs_os::sharing::DmaDescriptor;
use softverbs_os::span::{GatherList, Span};
use softverbs_os::thread_state::ThreadId;

/// The state of the owner's engine as a server of these stores.
#[derive(FromBytes)]
#[repr(C)]
pub struct StoreServer {
    /// Set while the engine polls the descriptors, so that a requester need not ring the doorbell.
    pub is_listening: AtomicU32,
    /// Counts the doorbells that the engine has answered.
    pub rounds: AtomicU32,
}

/// The low two bits of a DMA descriptor's state word. The bits above count its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreProgress {
    /// The request has been withdrawn, or the owner has found it invalid.
    Unserved,
    Asked,
    Claimed,
    Done,
}

impl StoreProgress {
    fn of(state: u64) -> Self {
        [Self::Unserved, Self::Asked, Self::Claimed, Self::Done][state as usize & 3]
    }
}

pub fn progress(descriptor: &DmaDescriptor) -> StoreProgress {
    StoreProgress::of(descriptor.state.load(SeqCst))
}

/// Changes the progress of the request, unless its state word is no longer `state`.
fn advance(descriptor: &DmaDescriptor, state: u64, to: StoreProgress) -> Option<u64> {
    let next = state & !3 | to as u64;
    descriptor
        .state
        .compare_exchange(state, next, SeqCst, Relaxed)
        .ok()
        .map(|_| next)
}

/// Asks for the store of `bytes`, at most a cache line, at the place that `wanted` names.
pub fn ask(descriptor: &DmaDescriptor, wanted: &KeyUse, bytes: GatherList<'_>) {
    descriptor.address.store(wanted.address, Relaxed);
    descriptor
        .key_and_len
        .store(pack(wanted.key.0, wanted.len), Relaxed);
    descriptor
        .pd_and_qpn
        .store(pack(wanted.pd, wanted.qpn.get()), Relaxed);
    bytes.copy_to(Span::of_words(&descriptor.bytes));
    let next = (descriptor.state.load(Relaxed) | 3).wrapping_add(1);
    descriptor
        .state
        .store(next | StoreProgress::Asked as u64, SeqCst);
}

/// Withdraws a request that the owner has not begun. Returns whether the owner will store nothing more.
pub fn withdraw(descriptor: &DmaDescriptor) -> bool {
    let state = descriptor.state.load(SeqCst);
    match StoreProgress::of(state) {
        StoreProgress::Asked => advance(descriptor, state, StoreProgress::Unserved).is_some(),
        other => other != StoreProgress::Claimed,
    }
}

/// Withdraws a request from a thread that has been stopped in the middle of it.
pub fn revoke(descriptor: &DmaDescriptor, stalled: Duration) {
    let state = descriptor.state.load(SeqCst);
    if StoreProgress::of(state) == StoreProgress::Claimed
        && ThreadId(descriptor.server.load(SeqCst)).is_stopped(stalled)
    {
        advance(descriptor, state, StoreProgress::Unserved);
    }
}

/// Lets `store` execute the descriptor's request, if it has one. Returns whether it had.
pub fn serve(
    descriptor: &DmaDescriptor,
    store: impl FnOnce(KeyUse, GatherList<'_>, Permit<'_>) -> bool,
) -> bool {
    let state = descriptor.state.load(SeqCst);
    if StoreProgress::of(state) != StoreProgress::Asked {
        return false;
    }
    descriptor.server.store(ThreadId::current().0, Relaxed);
    let Some(claimed) = advance(descriptor, state, StoreProgress::Claimed) else {
        return false;
    };
    let (key, len) = unpack(descriptor.key_and_len.load(Relaxed));
    let (pd, qpn) = unpack(descriptor.pd_and_qpn.load(Relaxed));
    let wanted = KeyUse {
        key: Key(key),
        side: KeyKind::Remote,
        address: descriptor.address.load(Relaxed),
        len: len.min(LINE as u32),
        needs: Access::REMOTE_WRITE,
        pd,
        qpn: Qpn::new(qpn),
    };
    let (bytes, permit) = (
        Span::of_words(&descriptor.bytes),
        Permit {
            word: &descriptor.state,
            expected: claimed,
        },
    );
    let is_stored = store(wanted, bytes.bytes().split(wanted.len as usize).0, permit);
    advance(
        descriptor,
        claimed,
        if is_stored {
            StoreProgress::Done
        } else {
            StoreProgress::Unserved
        },
    );
    true
}
