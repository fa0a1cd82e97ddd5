//! A receive's CQE in shared memory: pending in a DMA slot, and as an entry of the ring.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use zerocopy::FromBytes;

use crate::arena::dma::Ticket;
use crate::arena::{pack, unpack};
use softverbs_model::{Completion, CompletionFlags, CompletionOpcode, Qpn, Status};

const WORDS: usize = 8;

/// A CQE as eight words: the work queue with the status, opcode, flags and service level; the `wr_id`; the
/// length; the immediate data; a QP number; the timestamp.
type Words = [u32; WORDS];

/// Of the two QP numbers only the one that the owner cannot know is kept: `source`, or for XRC `qpn`.
#[inline]
fn encode(member: u32, completion: &Completion) -> Words {
    let diagnostics = completion.status as u32
        | u32::from(completion.opcode == CompletionOpcode::ReceiveWrite) << 5
        | u32::from(completion.flags.bits() | completion.service_level << 4) << 6;
    let (id, time) = (unpack(completion.id), unpack(completion.timestamp));
    let qpn = completion.source.max(completion.qpn).get();
    [
        member << 14 | diagnostics,
        id.0,
        id.1,
        completion.len,
        completion.immediate,
        qpn,
        time.0,
        time.1,
    ]
}

#[inline]
fn decode(
    [
        diagnostics,
        id_low,
        id_high,
        len,
        immediate,
        qpn,
        time_low,
        time_high,
    ]: Words,
) -> (u32, Completion) {
    let flags = (diagnostics >> 6) as u8;
    let completion = Completion {
        id: pack(id_low, id_high),
        status: Status::try_from(diagnostics & 0x1f).unwrap_or(Status::General),
        opcode: match diagnostics >> 5 & 1 {
            0 => CompletionOpcode::Receive,
            _ => CompletionOpcode::ReceiveWrite,
        },
        flags: CompletionFlags::from_bits_truncate(flags & 0xf),
        service_level: flags >> 4,
        len,
        immediate,
        qpn: Qpn::new(qpn),
        source: Qpn::new(qpn),
        timestamp: pack(time_low, time_high),
    };
    (diagnostics >> 14, completion)
}

/// The CQE that a responder is about to commit. It stays as it is until its entry is visible.
#[derive(FromBytes)]
#[repr(C)]
pub struct PendingCqe {
    /// Twice the responder's ticket, plus one once the CQE has been committed.
    state: AtomicU32,
    words: [AtomicU32; WORDS],
}

impl PendingCqe {
    #[inline]
    pub(super) fn set(&self, ticket: Ticket, member: u32, completion: &Completion) -> Words {
        let words = encode(member, completion);
        // Pairs with the fence in `copy_from`: whoever reads these words sees the last entry visible.
        fence(Release);
        self.state.store(ticket.0 << 1, Relaxed);
        self.words
            .iter()
            .zip(words)
            .for_each(|(to, word)| to.store(word, Relaxed));
        words
    }

    #[inline]
    pub(super) fn set_published(&self, ticket: Ticket) {
        self.state.store(ticket.0 << 1 | 1, Release);
    }

    /// Forgets the CQE when its DMA slot is released, since the slot's ticket will be used again.
    #[inline(always)]
    pub fn clear(&self) {
        self.state.store(0, Release);
    }

    /// Whether the responder with `ticket` has committed a CQE. The CQ must have been settled.
    pub fn is_published(&self, ticket: Ticket) -> bool {
        self.state.load(Acquire) == ticket.0 << 1 | 1
    }
}

/// One CQE, in one cache line. Above each of its words is the position, plus one, at which that word
/// last changed. The first always changes, and is stored last.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct SharedCqe([AtomicU64; WORDS]);

impl SharedCqe {
    #[inline]
    pub(super) fn load(&self) -> [u64; WORDS] {
        self.0.each_ref().map(|word| word.load(Acquire))
    }

    #[inline]
    fn is_visible(&self, position: u32) -> bool {
        unpack(self.0[0].load(Acquire)).1 == position.wrapping_add(1)
    }

    #[inline]
    pub(super) fn read(&self, position: u32) -> Option<(u32, Completion)> {
        self.is_visible(position)
            .then(|| decode(self.load().map(|word| word as u32)))
    }

    /// Stores the CQE at `position`. `before` was loaded while that was not yet visible.
    #[inline]
    pub(super) fn replace(&self, before: [u64; WORDS], words: Words, position: u32) {
        for at in (0..WORDS)
            .rev()
            .filter(|at| *at == 0 || before[*at] as u32 != words[*at])
        {
            let word = pack(words[at], position.wrapping_add(1));
            // If this fails, another thread has stored the same.
            let _ = self.0[at].compare_exchange(before[at], word, AcqRel, Acquire);
        }
    }

    /// Stores another thread's CQE, which is the one at `position` for as long as `is_last` says so.
    #[inline]
    pub(super) fn copy_from(
        &self,
        pending: &PendingCqe,
        position: u32,
        is_last: impl FnOnce() -> bool,
    ) {
        if self.is_visible(position) {
            return;
        }
        let (before, state) = (self.load(), pending.state.load(Acquire));
        let words = pending.words.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        if !self.is_visible(position) && is_last() {
            let _ = pending
                .state
                .compare_exchange(state, state | 1, AcqRel, Relaxed);
            self.replace(before, words, position);
        }
    }
}
