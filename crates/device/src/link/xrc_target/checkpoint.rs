//! How far a target QP on the wire has come, kept in its domain so that any opener can go on from there.
//!
//! Nothing is acknowledged before it is recorded here. That includes the bytes of an unfinished send,
//! which an SRQ takes only whole: they are in the domain's reassembly buffer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use softverbs_model::{Key, Psn, Qpn};
use softverbs_os::identity::ProcessIdentity;
use softverbs_os::robust_lock::{RobustGuard, RobustLock};
use softverbs_roce::packet::Reth;
use softverbs_roce::transport::{MAX_RESOURCES, PartialMessage, Responder, ResponderCheckpoint};

use super::reassembly::ReassemblyBuffer;

const BETWEEN_MESSAGES: u64 = 0;
const IN_SEND: u64 = 1;
const IN_WRITE: u64 = 2;

#[derive(zerocopy::FromBytes)]
#[repr(C)]
pub(crate) struct Checkpoint {
    lock: RobustLock,
    /// The process that last had the lock. Any other has to catch up.
    writer: AtomicU32,
    /// The number of the connection that the other fields describe.
    route: AtomicU64,
    /// The PSN, the kind of message and the offset in it. Storing this commits the rest.
    place: AtomicU64,
    target: [AtomicU64; 2],
    msn: AtomicU32,
    /// Whether something may have happened that `place` does not show, and that must not happen twice.
    is_in_doubt: AtomicU32,
    /// How many atomics there have been, and the PSNs and results of the latest.
    atomics: AtomicU64,
    results: [[AtomicU64; 2]; MAX_RESOURCES],
}

/// The process before us has left too little to go on from.
#[derive(Debug)]
pub struct Lost;

/// The checkpoint's lock, which is held for one run of packets.
pub struct CheckpointGuard<'a> {
    checkpoint: &'a Checkpoint,
    reassembly: &'a ReassemblyBuffer,
    qpn: Qpn,
    me: u32,
    route: u64,
    _held: RobustGuard<'a>,
}

impl Checkpoint {
    pub fn take<'a>(
        &'a self,
        me: &ProcessIdentity,
        reassembly: &'a ReassemblyBuffer,
        qpn: Qpn,
        route: u64,
    ) -> Option<CheckpointGuard<'a>> {
        Some(CheckpointGuard {
            _held: self.lock.take_as(me).ok()?.0,
            checkpoint: self,
            reassembly,
            qpn,
            me: me.tag().0,
            route,
        })
    }

    /// The next PSN of `route`, once it has had a packet. This needs no lock.
    pub fn expected(&self, route: u64) -> Option<Psn> {
        (self.route.load(Acquire) == route).then(|| self.progress().expected)
    }

    fn progress(&self) -> ResponderCheckpoint {
        let place = self.place.load(Acquire);
        let [address, rest] = self.target.each_ref().map(|word| word.load(Relaxed));
        let target = Reth {
            address,
            key: Key(rest as u32),
            length: (rest >> 32) as u32,
        };
        let kind = place >> 24 & 0xff;
        ResponderCheckpoint {
            expected: Psn::new(place as u32),
            msn: self.msn.load(Relaxed),
            message: (kind != BETWEEN_MESSAGES).then_some(PartialMessage {
                target: (kind == IN_WRITE).then_some(target),
                offset: (place >> 32) as u32,
            }),
        }
    }

    fn results(&self) -> impl Iterator<Item = (Psn, u64)> {
        let count = self.atomics.load(Acquire) as usize;
        (count.saturating_sub(MAX_RESOURCES)..count).map(|number| {
            let [psn, original] = &self.results[number % MAX_RESOURCES];
            (Psn::new(psn.load(Relaxed) as u32), original.load(Relaxed))
        })
    }
}

/// How many bytes of an unfinished send have come.
fn unfinished(progress: ResponderCheckpoint) -> Option<usize> {
    let send = progress.message.filter(|message| message.target.is_none());
    send.map(|send| send.offset as usize)
}

impl CheckpointGuard<'_> {
    /// Brings `responder` and the unfinished send in `bytes` up to date.
    pub fn catch_up(&self, responder: &mut Responder, bytes: &mut Vec<u8>) -> Result<(), Lost> {
        let checkpoint = self.checkpoint;
        let is_current = checkpoint.writer.swap(self.me, Relaxed) == self.me;
        if checkpoint.route.load(Relaxed) != self.route {
            checkpoint.atomics.store(0, Relaxed);
            self.commit(responder.progress());
            checkpoint.route.store(self.route, Release);
            return Ok(());
        }
        if is_current {
            return Ok(());
        }
        let progress = checkpoint.progress();
        responder.resume(progress, checkpoint.results());
        if checkpoint.is_in_doubt.load(Relaxed) != 0 {
            return Err(Lost);
        }
        let len = unfinished(progress).unwrap_or(0);
        *bytes = self.reassembly.read(self.qpn.index(), len).ok_or(Lost)?;
        Ok(())
    }

    /// Marks the checkpoint as possibly behind, before a CQE or an atomic. The next commit clears the
    /// mark.
    pub fn mark_in_doubt(&self) {
        self.checkpoint.is_in_doubt.store(1, SeqCst);
    }

    pub fn note_atomic(&self, original: u64) {
        let checkpoint = self.checkpoint;
        let count = checkpoint.atomics.load(Relaxed);
        let [psn, result] = &checkpoint.results[count as usize % MAX_RESOURCES];
        psn.store(checkpoint.progress().expected.get().into(), Relaxed);
        result.store(original, Relaxed);
        checkpoint.atomics.store(count + 1, Release);
    }

    /// Records the progress after a packet. That of an unfinished send waits for [`CheckpointGuard::end`].
    pub fn note(&self, progress: ResponderCheckpoint) {
        if unfinished(progress).is_none() {
            self.commit(progress);
        }
    }

    /// Stores the new part of `bytes`, which are those of the unfinished send if there is one, and
    /// unlocks.
    pub fn end(self, progress: ResponderCheckpoint, bytes: &[u8]) {
        let Some(len) = unfinished(progress) else {
            return;
        };
        let stored = unfinished(self.checkpoint.progress()).unwrap_or(0);
        let is_kept = (bytes.get(stored..len))
            .is_some_and(|new| self.reassembly.write(self.qpn.index(), stored, new));
        // Otherwise we can still finish it, but nobody else can.
        match is_kept {
            true => self.commit(progress),
            false => self.mark_in_doubt(),
        }
    }

    fn commit(&self, progress: ResponderCheckpoint) {
        let checkpoint = self.checkpoint;
        let was_reassembling = unfinished(checkpoint.progress()).is_some();
        let (kind, offset) = match progress.message {
            None => (BETWEEN_MESSAGES, 0),
            Some(PartialMessage { target, offset }) => {
                if let Some(target) = target {
                    let rest = u64::from(target.length) << 32 | u64::from(target.key.0);
                    checkpoint.target[0].store(target.address, Relaxed);
                    checkpoint.target[1].store(rest, Relaxed);
                }
                (target.map_or(IN_SEND, |_| IN_WRITE), offset)
            }
        };
        checkpoint.msn.store(progress.msn, Relaxed);
        let place = u64::from(offset) << 32 | kind << 24 | u64::from(progress.expected.get());
        checkpoint.place.store(place, Release);
        checkpoint.is_in_doubt.store(0, Release);
        if was_reassembling && kind != IN_SEND {
            self.reassembly.clear(self.qpn.index());
        }
    }
}
