//! The slow way to registered memory, for a region whose pages lie in [extents](crate::arena::extents).

use softverbs_model::{Access, CompletionError, DeliveryError, KeyProblem, KeyUse, Sge};
use softverbs_os::memory::{CopyError, Protection};
use softverbs_os::span::{GatherList, ScatterList, Span, SpanList};

use super::access::{AccessError, CHUNK, KeyScope};
use super::dma::DmaTarget;
use crate::arena::ProcessView;
use crate::arena::extents::Located;
use crate::arena::pins::Pin;

impl ProcessView<'_> {
    /// Calls `copy` in order with each part of `bytes`, which are for `offset` and the address `home` of a pinned
    /// access, and where that part is now.
    fn in_extents<const W: bool>(
        &self,
        wanted: &KeyUse,
        (mut offset, mut home): (u32, u64),
        mut bytes: SpanList<'_, W>,
        copy: impl Fn(Located, u32, SpanList<'_, W>) -> Result<(), CopyError>,
    ) -> Result<(), CopyError> {
        let extents = self.extents(wanted.key).ok_or(CopyError::Unmapped)?;
        let (end, mut left) = (home.wrapping_add(bytes.len() as u64), None);
        while bytes.len() > 0 {
            let located = extents.locate(home..end).ok_or(CopyError::Unmapped)?;
            let (part, rest) = bytes.split(located.len);
            if let (None, Some(how)) = (left, located.left) {
                self.report_stale(wanted, *left.insert(how));
            }
            copy(located, offset, part)?;
            offset += located.len as u32;
            (home, bytes) = (home + located.len as u64, rest);
        }
        Ok(())
    }

    /// # Safety
    /// The key is pinned, and permits a write of these bytes.
    #[cold]
    pub(super) unsafe fn write_extents(
        &self,
        wanted: &KeyUse,
        start: (u32, u64),
        from: GatherList<'_>,
    ) -> Result<(), CopyError> {
        self.in_extents(wanted, start, from, |to, offset, part| {
            let (denied, _rights) = to.denied.lift_key();
            let Some(keys) = self.keys.filter(|_| !denied.allows(true)) else {
                // SAFETY: the caller's promise, and the extent has the pages that were registered.
                return unsafe { self.dma_write(&target(wanted, offset, to), part) };
            };
            let mut bytes = vec![0; part.len()];
            part.copy_to(Span::from(&mut bytes[..]));
            let Some(permit) = self.permit else {
                // SAFETY: as above.
                let is_written = unsafe { keys.forced.write(to.address, &bytes) };
                return is_written.then_some(()).ok_or(CopyError::Unmapped);
            };
            // A store that a peer has asked for has no descriptor of its own, so that peer makes it.
            let vector = self.own_vector().ok_or(CopyError::Revoked)?;
            // SAFETY: as above.
            unsafe {
                keys.forced
                    .write_revocably(to.address, &bytes, vector, permit)
            }
        })
    }

    /// # Safety
    /// The key is pinned, and covers these bytes.
    #[cold]
    pub(super) unsafe fn read_extents(
        &self,
        wanted: &KeyUse,
        start: (u32, u64),
        to: ScatterList<'_>,
    ) -> Result<(), CopyError> {
        self.in_extents(wanted, start, to, |from, offset, part| {
            let (denied, _rights) = from.denied.lift_key();
            let Some(keys) = self.keys.filter(|_| !denied.allows(false)) else {
                // SAFETY: the caller's promise, and the extent has the pages that were registered.
                return unsafe { self.dma_read(&target(wanted, offset, from), part) };
            };
            let mut bytes = vec![0; part.len()];
            let is_read = keys.forced.read(from.address, &mut bytes);
            (is_read.then(|| part.copy_from(Span::from(&bytes[..])))).ok_or(CopyError::Unmapped)
        })
    }

    /// As [`ProcessView::with_list`], by way of a buffer. A list to write is read first, since
    /// `use_bytes` need not fill it.
    #[cold]
    #[inline(never)]
    pub(super) fn with_bounce_buffer<const W: bool, T>(
        self,
        _all_keys: Pin<'_>,
        scope: KeyScope,
        list: &[Sge],
        use_bytes: impl FnOnce(SpanList<'_, W>) -> Result<T, DeliveryError>,
    ) -> Result<T, DeliveryError> {
        let needs = Access::local(W);
        let mut buffer = vec![0; Sge::total(list).min(CHUNK.into()) as usize];
        // The keys are checked once, so that nothing is refused as busy after `use_bytes` has run.
        let (mut pieces, mut end) = (Vec::new(), 0);
        for sge in list {
            let wanted = scope.local(*sge, needs);
            let range = end..buffer.len().min(end + sge.length as usize);
            end = range.end;
            let checked = self
                .check(wanted)
                .map_err(|error| refusal(&wanted, error))?;
            // SAFETY: every key is pinned.
            unsafe { checked.read(0, Span::from(&mut buffer[range.clone()]).bytes()) }
                .map_err(|error| refusal(&wanted, error))?;
            pieces.push((checked, wanted, range));
        }
        // SAFETY: the buffer is ours, and nothing else touches it while the span is in use.
        let span = unsafe { Span::new(buffer.as_mut_ptr().expose_provenance() as u64, end as u32) };
        let result = use_bytes(span.bytes())?;
        for (checked, wanted, range) in pieces.into_iter().filter(|_| W) {
            // SAFETY: every key is pinned.
            unsafe { checked.write(0, Span::from(&buffer[range]).bytes()) }
                .map_err(|error| refusal(&wanted, error))?;
        }
        Ok(result)
    }
}

fn target(wanted: &KeyUse, offset: u32, located: Located) -> DmaTarget<'_> {
    DmaTarget {
        wanted,
        offset,
        address: located.address,
        is_mappable: false,
        protection: Protection::Ignored,
    }
}

fn refusal(wanted: &KeyUse, error: AccessError) -> DeliveryError {
    match error {
        AccessError::Busy => DeliveryError::Busy,
        AccessError::Key(fault) => CompletionError::LocalKey(fault).into(),
        AccessError::Copy(_) => {
            CompletionError::LocalKey(wanted.error(KeyProblem::Unmapped)).into()
        }
    }
}
