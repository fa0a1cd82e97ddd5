//! The requester's private state of its staging ring: what has not landed yet, and where there is room.

use std::sync::Arc;
use std::time::{Duration, Instant};

use softverbs_model::{Destination, Psn, SendFlags, SendRequest};
use softverbs_os::arena::LINE;
use softverbs_os::span::GatherList;

use super::stores::StoreMethod;
use crate::arena::staging_ring::{
    AHEAD, ENTRIES, INLINE, PAYLOAD_ROOM, StagedRequest, StagingRing,
};
use crate::queues::staging::Rings;

/// Positions wrap at 2³². Those that stand still are moved up this often, so that they never compare as
/// newer.
const RENEW_EVERY: u32 = 1 << 16;

/// What the requester keeps of a staged request, to execute it itself if need be.
#[derive(Clone, Copy, Debug, Default)]
struct StagedWqe {
    id: u64,
    flags: SendFlags,
    next_psn: Psn,
    /// The `payload_tail` before it was staged.
    payload_start: u32,
}

pub struct RingWriter {
    pub rings: Arc<Rings>,
    /// The position of the oldest request that is not known to have landed, and that of the next.
    head: u32,
    tail: u32,
    payload_tail: u32,
    /// Since when `head` has been seen to stand still.
    stalled: Option<Instant>,
    stores: StoreMethod,
    wqes: Box<[StagedWqe; ENTRIES as usize]>,
}

impl RingWriter {
    /// `rings` must have an outbound ring.
    pub fn new(rings: Arc<Rings>) -> Self {
        // The array is built on the heap, since the posting thread may be a coroutine with a small stack.
        let wqes = vec![StagedWqe::default(); ENTRIES as usize];
        Self {
            rings,
            head: 0,
            tail: 0,
            payload_tail: 0,
            stalled: None,
            stores: StoreMethod::default(),
            wqes: wqes.try_into().expect("the lengths are equal"),
        }
    }

    #[inline(always)]
    pub fn ring(&self) -> &StagingRing {
        self.rings.outbound.get().expect("a sender has a ring")
    }

    #[inline(always)]
    pub fn tail(&self) -> u32 {
        self.tail
    }

    pub fn head(&self) -> u32 {
        self.head
    }

    #[inline(always)]
    pub fn in_flight(&self) -> u32 {
        self.tail.wrapping_sub(self.head)
    }

    #[inline(always)]
    fn wqe(&self, position: u32) -> &StagedWqe {
        &self.wqes[(position % ENTRIES) as usize]
    }

    #[inline(always)]
    fn payload_head(&self) -> u32 {
        match self.in_flight() {
            0 => self.payload_tail,
            _ => self.wqe(self.head).payload_start,
        }
    }

    /// Takes an acknowledgement, unless it is old or impossible.
    #[inline(always)]
    fn advance(&mut self, ack: u32) {
        if (1..=self.in_flight()).contains(&ack.wrapping_sub(self.head)) {
            (self.head, self.stalled) = (ack, None);
        }
    }

    /// Finds out what has landed.
    #[inline(never)]
    pub fn refresh(&mut self) {
        self.advance(self.rings.last_piggybacked());
        if self.in_flight() > 0 {
            self.advance(self.rings.acknowledged());
        }
    }

    /// Where a payload of `len` bytes would start and end, if there is room for its request. Each
    /// starts a cache line, and none wraps around.
    #[inline(always)]
    fn place(&self, len: u32) -> Option<(u32, u32)> {
        (self.in_flight() < ENTRIES - 2 * AHEAD).then_some(())?;
        if len <= INLINE {
            return Some((self.payload_tail, self.payload_tail));
        }
        let before_end = PAYLOAD_ROOM - self.payload_tail % PAYLOAD_ROOM;
        let start = self
            .payload_tail
            .wrapping_add(if len <= before_end { 0 } else { before_end });
        let end = start.wrapping_add(len.next_multiple_of(LINE as u32));
        (end.wrapping_sub(self.payload_head()) <= PAYLOAD_ROOM).then_some((start, end))
    }

    pub fn has_room(&self, len: u32) -> bool {
        self.place(len).is_some()
    }

    /// Stages `request`, as `staged`, unless the ring is full.
    #[inline(always)]
    pub fn stage(
        &mut self,
        request: &SendRequest,
        staged: &StagedRequest,
        next_psn: Psn,
        bytes: GatherList<'_>,
    ) -> Option<()> {
        let len = bytes.len() as u32;
        let (start, end) = match self.place(len) {
            Some(place) => place,
            None => {
                self.refresh();
                self.place(len)?
            }
        };
        let bypasses_cache = self.stores.bypasses_cache(len);
        self.ring().stage(
            self.tail,
            staged,
            bytes,
            start % PAYLOAD_ROOM,
            bypasses_cache,
        );
        self.ring().prefetch_to_write(self.tail.wrapping_add(AHEAD));
        self.wqes[(self.tail % ENTRIES) as usize] = StagedWqe {
            id: request.id,
            flags: request.flags,
            next_psn,
            payload_start: self.payload_tail,
        };
        (self.tail, self.payload_tail) = (self.tail.wrapping_add(1), end);
        if self.tail.is_multiple_of(RENEW_EVERY) {
            self.renew();
        }
        Some(())
    }

    /// Moves up the restart position and the piggybacked acknowledgement, which may stand still for ever
    /// and would then compare as new. Neither says anything new here: the CQEs of requests this old have
    /// long been collected.
    #[cold]
    fn renew(&self) {
        self.ring().restart_at(self.head);
        self.rings
            .set_last_piggybacked(self.head.wrapping_sub(RENEW_EVERY));
    }

    /// Whether the target has landed nothing for as long as it would take us to do it all ourselves, and for
    /// `grace` more.
    pub fn is_overdue(&mut self, grace: Duration) -> bool {
        let bytes = self.payload_tail.wrapping_sub(self.payload_head());
        let nanoseconds = 2_000 * self.in_flight() + bytes / 4;
        let since = *self.stalled.get_or_insert_with(Instant::now);
        !self.ring().is_polled()
            || since.elapsed() > grace + Duration::from_nanos(nanoseconds.into())
    }

    /// Keeps the target from landing any more of what is staged. The caller holds the lock of the
    /// target's QP, which expects `psn`, or there is no such QP any more.
    pub fn stop(&mut self, psn: Option<Psn>) {
        self.refresh();
        self.ring().restart_at(self.tail);
        // A landing thread that was stopped may have committed more than it has acknowledged.
        let psn = psn.filter(|_| !self.ring().is_detached());
        let mut positions = (0..self.in_flight()).map(|step| self.head.wrapping_add(step));
        if let Some(last) = positions.find(|position| Some(self.wqe(*position).next_psn) == psn) {
            self.advance(last.wrapping_add(1));
        }
    }

    /// After a [`RingWriter::stop`]: hands each request that has not landed to `take`, the last first, with
    /// its PSN and its bytes, or with nothing if the target has damaged the ring.
    pub fn take_back(
        &mut self,
        mut take: impl FnMut(u64, SendFlags, Option<(SendRequest, Psn, GatherList<'_>)>),
    ) {
        for position in (0..self.in_flight())
            .rev()
            .map(|step| self.head.wrapping_add(step))
        {
            let (StagedWqe { id, flags, .. }, read) =
                (*self.wqe(position), self.ring().read(position));
            let destination = Destination::Connected;
            let describe = |staged: &StagedRequest| SendRequest {
                id,
                flags,
                operation: staged.operation(),
                destination,
            };
            take(
                id,
                flags,
                read.as_ref()
                    .map(|(staged, bytes)| (describe(staged), staged.psn, bytes.bytes())),
            );
        }
        self.advance(self.tail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arena::staging_ring::is_after;
    use crate::runtime::life::Quota;
    use softverbs_model::{ImmOrInv, Operation};
    use softverbs_os::mapped_file::MappedFile;

    #[test]
    fn a_long_stream_is_never_taken_for_acknowledged_or_taken_back() {
        let rings = Arc::new(Rings::new(Quota::new("rings", 1).claim(1).unwrap()));
        (rings.outbound).get_or_init(|| MappedFile::create("ring").unwrap().0);
        let mut sender = RingWriter::new(Arc::clone(&rings));
        let request = SendRequest {
            id: 0,
            flags: SendFlags::empty(),
            operation: Operation::Send(ImmOrInv::None),
            destination: Destination::Connected,
        };
        let staged = StagedRequest {
            to: None,
            immediate: None,
            is_solicited: false,
            is_signaled: false,
            service_level: 0,
            psn: Psn::default(),
            ack: 0,
        };
        // Twice round the positions, in leaps of an eighth.
        for leap in 1..=16u32 {
            let start = (leap << 29).wrapping_sub(4);
            (sender.head, sender.tail) = (start, start);
            for position in (0..8).map(|step| start.wrapping_add(step)) {
                (sender.stage(&request, &staged, staged.psn, GatherList::new(&[]))).unwrap();
                assert!(!is_after(rings.piggybacked(), position), "{position:#x}");
                assert_eq!(sender.ring().resume(position), position);
                sender.ring().acknowledge(sender.tail());
                sender.refresh();
            }
        }
    }
}
