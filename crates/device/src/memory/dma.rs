//! Moving the bytes of a checked access, in the way that suits the process that has the memory.
//!
//! Every way stores each byte of a write once, with its tail last, and can be revoked.

use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use crate::arena::ProcessView;
use softverbs_model::{Access, KeyUse};
use softverbs_os::memory::{AddressSpace, CopyError, PeerProcess, Protection};
use softverbs_os::rseq::{Permit, RseqThread};
use softverbs_os::span::{GatherList, Interrupted, ScatterList, Span, SpanList};

/// From this length on, a copy through our mapping of shared pages saves more than a second system call
/// costs.
const WORTH_A_CALL: u64 = 32 << 10;

/// Up to this length, `/proc/self/mem` is the faster way, since it needs no guard page.
const SHORT: usize = 4096;

/// Where one copy goes or comes from.
#[derive(Clone, Copy)]
pub struct DmaTarget<'a> {
    /// The access that it is part of, and its offset in that.
    pub wanted: &'a KeyUse,
    pub offset: u32,
    /// In the process that has the memory.
    pub address: u64,
    /// Whether the pages are still at the address that they were registered at.
    pub is_mappable: bool,
    pub protection: Protection,
}

impl DmaTarget<'_> {
    pub(super) fn after(&self, bytes: usize) -> Self {
        Self {
            offset: self.offset + bytes as u32,
            address: self.address.wrapping_add(bytes as u64),
            ..*self
        }
    }
}

impl<'a> ProcessView<'a> {
    /// # Safety
    /// The key is pinned, and permits a write of these bytes.
    #[inline]
    pub unsafe fn dma_write(
        &self,
        to: &DmaTarget<'_>,
        from: GatherList<'_>,
    ) -> Result<(), CopyError> {
        // SAFETY: the address is the caller's, or that of the same bytes in a view.
        let place = |address, len: usize| unsafe { Span::new(address, len as u32) };
        let AddressSpace::Other(process) = self.memory else {
            let Err(Interrupted(done)) = self.land(from, place(to.address, from.len())) else {
                return Ok(());
            };
            let (rest, to) = (from.split(done).1, to.after(done));
            return (self.irrevocably(|| rest.write_ordered(place(to.address, rest.len()))))
                .ok_or(CopyError::Revoked);
        };
        self.in_parts(
            to,
            from,
            |part, ours| self.land(part, place(ours, part.len())),
            |to, part| {
                fence(Release);
                self.write_private(process, to, part)
            },
        )
    }

    /// # Safety
    /// The key is pinned, and covers these bytes.
    #[inline]
    pub unsafe fn dma_read(
        &self,
        from: &DmaTarget<'_>,
        to: ScatterList<'_>,
    ) -> Result<(), CopyError> {
        // SAFETY: the address is the caller's, or that of the same bytes in a view.
        let place = |address, len: usize| unsafe { Span::new(address, len as u32) };
        let AddressSpace::Other(process) = self.memory else {
            to.copy_from(place(from.address, to.len()));
            return Ok(());
        };
        let read_view = |part: ScatterList<'_>, ours: u64| {
            part.spans()
                .try_fold(0, |done, span| {
                    let copied = self.land(place(ours + done as u64, span.len()).bytes(), span);
                    copied
                        .map(|()| done + span.len())
                        .map_err(|Interrupted(more)| Interrupted(done + more))
                })
                .map(drop)
        };
        self.in_parts(from, to, read_view, |from, part| {
            self.read_private(process, from, part)
        })
    }

    /// Copies within our own address space, as far as that can be done revocably.
    #[inline(always)]
    pub fn land(&self, from: GatherList<'_>, to: Span<'_, true>) -> Result<(), Interrupted> {
        let Some(permit) = self.permit else {
            from.write_ordered(to);
            return Ok(());
        };
        from.write_revocably(
            to,
            RseqThread::of_this_thread().ok_or(Interrupted(0))?,
            permit,
        )
    }

    /// Moves `bytes` in order: those on pages that the process shares by `in_view`, which is given
    /// our address of them, and all others by `in_process`.
    #[inline(always)]
    fn in_parts<const W: bool>(
        &self,
        target: &DmaTarget<'_>,
        bytes: SpanList<'_, W>,
        in_view: impl Fn(SpanList<'_, W>, u64) -> Result<(), Interrupted>,
        in_process: impl Fn(&DmaTarget<'_>, SpanList<'_, W>) -> Result<(), CopyError>,
    ) -> Result<(), CopyError> {
        let mut done = 0;
        if let Some((shown, ours)) = self.view(
            target,
            target.address..target.address.saturating_add(bytes.len() as u64),
        ) {
            let (before, rest) = bytes.split((shown.start - target.address) as usize);
            let within = rest.split((shown.end - shown.start) as usize).0;
            if before.len() > 0 {
                in_process(target, before)?;
            }
            done = before.len()
                + in_view(within, ours).map_or_else(|Interrupted(done)| done, |()| within.len());
        }
        match bytes.split(done).1 {
            rest if rest.len() == 0 => Ok(()),
            rest => in_process(&target.after(done), rest),
        }
    }

    /// The part of `range` that is worth reaching through a view, and our address of it.
    #[inline]
    fn view(&self, target: &DmaTarget<'_>, range: Range<u64>) -> Option<(Range<u64>, u64)> {
        target.is_mappable.then_some(())?;
        let shared = self.key_slot(target.wanted.key)?.shared();
        let part = shared.start.max(range.start)..shared.end.min(range.end);
        let (shown, ours) = self.page_file()?.view(part.clone(), part.start)?;
        (shown == range || shown.end - shown.start >= WORTH_A_CALL).then_some((shown, ours))
    }

    #[inline(never)]
    fn write_private(
        &self,
        process: &PeerProcess,
        to: &DmaTarget<'_>,
        from: GatherList<'_>,
    ) -> Result<(), CopyError> {
        // An atomic holds its word's lock, so a second store undoes nothing.
        if to.wanted.needs == Access::REMOTE_ATOMIC
            && let Some(result) = self.by_file_if_short(process, to, from)
        {
            return result;
        }
        let done = self.split_if_long(process, to, from)?;
        let (to, from) = (&to.after(done), from.split(done).1);
        let (body, tail) = from.split_tail(to.address);
        tail.joined(|tail| {
            let (tail, end) = (tail.bytes(), to.after(body.len()));
            // The kernel copies one vector after the other, and x86 keeps that order.
            let moved = match cfg!(target_arch = "x86_64") || body.len() == 0 {
                true => self.by_pid(process, to, &[body, tail])?,
                false => match self.by_pid(process, to, &[body])? {
                    Some(moved) if moved == body.len() => {
                        fence(Release);
                        Some(moved + self.by_pid(process, &end, &[tail])?.unwrap_or(0))
                    }
                    other => other,
                },
            };
            if moved.is_some() || to.wanted.needs != Access::REMOTE_WRITE {
                return self.rest_by_file(process, to, from, moved);
            }
            self.rest_by_file(process, to, body, None)?;
            fence(Release);
            let wanted = KeyUse {
                address: to.wanted.address.wrapping_add(end.offset.into()),
                len: tail.len() as u32,
                ..*to.wanted
            };
            match self
                .owner
                .is_some_and(|owner| owner.store(self, &wanted, tail))
            {
                true => Ok(()),
                false => self.rest_by_file(process, &end, tail, None),
            }
        })
    }

    #[inline(never)]
    fn read_private(
        &self,
        process: &PeerProcess,
        from: &DmaTarget<'_>,
        to: ScatterList<'_>,
    ) -> Result<(), CopyError> {
        if to.len() == from.wanted.len as usize
            && from.is_mappable
            && let Some(response) = self.ask_for_read(from.wanted)
        {
            to.copy_from(response);
            return Ok(());
        }
        if to.spans().nth(1).is_none()
            && let Some(result) = self.by_file_if_short(process, from, to)
        {
            return result;
        }
        let done = self.split_if_long(process, from, to)?;
        self.copy_in_any_order(process, &from.after(done), to.split(done).1)
    }

    /// Copies without storing a tail last. So it asks nothing of the owner, and leaves the descriptor's
    /// request as it is.
    pub(super) fn copy_in_any_order<const W: bool>(
        &self,
        process: &PeerProcess,
        target: &DmaTarget<'_>,
        bytes: SpanList<'_, W>,
    ) -> Result<(), CopyError> {
        self.rest_by_file(
            process,
            target,
            bytes,
            self.by_pid(process, target, &[bytes])?,
        )
    }

    fn dma_permit(&self) -> Permit<'a> {
        self.permit
            .expect("only a responder reaches another process's memory")
    }

    fn by_pid<const W: bool>(
        &self,
        process: &PeerProcess,
        target: &DmaTarget<'_>,
        parts: &[SpanList<'_, W>],
    ) -> Result<Option<usize>, CopyError> {
        let slot = self.dma_slot().expect("a responder has a DMA slot");
        process.copy_by_pid(target.address, parts, &slot.vectors, self.dma_permit())
    }

    /// Moves what a copy by process id has not: all if that was refused, and otherwise the bytes from
    /// a page that has been protected since it was registered.
    fn rest_by_file<const W: bool>(
        &self,
        process: &PeerProcess,
        target: &DmaTarget<'_>,
        bytes: SpanList<'_, W>,
        moved: Option<usize>,
    ) -> Result<(), CopyError> {
        let done = moved.unwrap_or(0);
        if done == bytes.len() {
            return Ok(());
        }
        if target.protection == Protection::Obeyed {
            if moved.is_some() {
                return Err(process.why_short());
            }
            process.check_protection(
                target.address..target.address.saturating_add(bytes.len() as u64),
                !W,
            )?;
        }
        self.by_file(process, &target.after(done), bytes.split(done).1)
    }

    /// Returns `None` if the copy is to go by process id. So does one that the file refuses, since that way
    /// cannot wait for the handler of a userfaultfd.
    fn by_file_if_short<const W: bool>(
        &self,
        process: &PeerProcess,
        target: &DmaTarget<'_>,
        bytes: SpanList<'_, W>,
    ) -> Option<Result<(), CopyError>> {
        (bytes.len() <= SHORT && target.protection == Protection::Ignored && process.has_file())
            .then(|| self.by_file(process, target, bytes))
            .filter(|result| *result != Err(CopyError::Unmapped))
    }

    fn by_file<const W: bool>(
        &self,
        process: &PeerProcess,
        target: &DmaTarget<'_>,
        bytes: SpanList<'_, W>,
    ) -> Result<(), CopyError> {
        let vector = self.dma_descriptor().map(|descriptor| &descriptor.vector);
        process.copy_by_file(target.address, bytes, vector, self.dma_permit())
    }
}
