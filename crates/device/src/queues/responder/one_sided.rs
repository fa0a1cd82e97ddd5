//! Requests that name the responder's memory by an rkey: writes, reads, atomics and flushes.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::{Envelope, Responder, Segment};
use crate::memory::access::{AccessError, Pinned, Scope};
use softverbs_model::injection::provocation;
use softverbs_model::{
    Access, Atomic, CompletionOpcode, Fault, KeyUse, Notice, Refusal, Remote, Status,
};
use softverbs_os::pages::MappingProbe;
use softverbs_os::span::{GatherList, ScatterList, Span};

impl<'a> Responder<'a> {
    /// Takes a segment of a write of `len` bytes. The last one may come with immediate data.
    #[inline(never)]
    pub fn write(
        &self,
        to: Remote,
        len: u32,
        segment: Segment,
        bytes: GatherList<'_>,
        envelope: &Envelope,
    ) -> Result<(), Refusal> {
        let write = || {
            let buffer = self.open(to, len, Access::REMOTE_WRITE)?;
            let has_immediate = segment.is_last && envelope.notice != Notice::None;
            let wqe = has_immediate.then(|| self.receive()).transpose()?;
            if let Some(buffer) = buffer {
                buffer
                    .write(segment.offset, bytes)
                    .map_err(|error| self.explain(error, Fault::RemoteKey))?;
            }
            let Some(wqe) = wqe else { return Ok(()) };
            self.complete(wqe, CompletionOpcode::ReceiveWrite, len, envelope)
        };
        write().map_err(|refusal| match refusal {
            Refusal::Fault(fault) => self.fail_write(fault, len, envelope),
            other => other,
        })
    }

    /// Fails a write of `len` bytes. A packet that has both the rkey and immediate data takes its
    /// receive first, so a bad rkey ends that. Of several packets, the first has only the rkey.
    #[cold]
    pub fn fail_write(&self, fault: Fault, len: u32, envelope: &Envelope) -> Refusal {
        let takes_receive = matches!(fault, Fault::RemoteKey(_))
            && envelope.notice != Notice::None
            && self.qp_type.is_reliable()
            && len <= self.slot().mtu().bytes();
        match takes_receive.then(|| self.receive()) {
            Some(Ok(_)) => self.fail_with(fault, Some(Status::LocalAccess)),
            Some(Err(Refusal::Busy)) => Refusal::Busy,
            _ => self.fail(fault),
        }
    }

    /// Gives the bytes at `offset` of a read of `len` bytes.
    #[inline(never)]
    pub fn read(
        &self,
        from: Remote,
        len: u32,
        offset: u32,
        to: ScatterList<'_>,
    ) -> Result<(), Refusal> {
        self.peek(from, len, offset, to)
            .map_err(|refusal| self.refuse(refusal))
    }

    /// As [`Responder::read`], but a fault leaves the QP as it is.
    #[inline]
    pub fn peek(
        &self,
        from: Remote,
        len: u32,
        offset: u32,
        to: ScatterList<'_>,
    ) -> Result<(), Refusal> {
        match self.open(from, len, Access::REMOTE_READ)? {
            Some(buffer) => buffer
                .read(offset, to)
                .map_err(|error| self.explain(error, Fault::RemoteKey)),
            None => Ok(()),
        }
    }

    /// Checks that `part` of a request's `len` bytes are still mapped. A fault leaves the QP as it is.
    pub fn check_pages(
        &self,
        survey: &mut MappingProbe,
        (at, len): (Remote, u32),
        part: Range<u32>,
        needs: Access,
    ) -> Result<(), Fault> {
        let (host, wanted) = (self.resources().host, self.key_use(at, len, needs));
        (host.check_pages(survey, &wanted, part)).map_err(Fault::RemoteKey)
    }

    /// Gives the word as it was before.
    pub fn atomic(&self, at: Remote, atomic: Atomic) -> Result<u64, Refusal> {
        let mut old = [0; 8];
        self.on_word(at, Access::REMOTE_ATOMIC, |word| {
            word.read(0, Span::from(&mut old[..]).bytes())?;
            let old = u64::from_ne_bytes(old);
            // A store of the same value could undo a write that has come since the read.
            match atomic.apply(old).filter(|new| *new != old) {
                Some(new) => word.write(0, Span::from(&new.to_ne_bytes()[..]).bytes()),
                None => Ok(()),
            }
        })?;
        Ok(u64::from_ne_bytes(old))
    }

    pub fn atomic_write(&self, to: Remote, bytes: [u8; 8]) -> Result<(), Refusal> {
        self.on_word(to, Access::REMOTE_WRITE, |word| {
            word.write(0, Span::from(&bytes[..]).bytes())
        })
    }

    fn on_word(
        &self,
        at: Remote,
        needs: Access,
        change: impl FnOnce(&Pinned<'_>) -> Result<(), AccessError>,
    ) -> Result<(), Refusal> {
        let host = self.resources().host;
        let run = || {
            if !at.address.is_multiple_of(8) {
                return Err(Fault::Unaligned(at.address).into());
            }
            let word = self.open(at, 8, needs)?.ok_or(Fault::Damaged)?;
            (host.with_word_locked(at.rkey, word.identity(), || change(&word))?)
                .map_err(|error| self.explain(error, Fault::RemoteKey))
        };
        run().map_err(|refusal| self.refuse(refusal))
    }

    /// Earlier writes are visible already, so a flush has only its key to check.
    pub fn flush(&self, at: Remote, len: Option<u32>, placement: Access) -> Result<(), Refusal> {
        let host = self.resources().host;
        let start = || Some(host.key_slot(at.rkey)?.region()?.start);
        let address = if len.is_some() {
            at.address
        } else {
            start().unwrap_or(0)
        };
        let wanted = self.key_use(Remote { address, ..at }, len.unwrap_or(0), placement);
        host.check_key(&wanted)
            .map(drop)
            .map_err(|fault| self.fail(Fault::RemoteKey(fault)))
    }

    /// Checks that `outstanding` reads and atomics, this one included, are allowed at a time.
    #[inline]
    pub fn check_depth(&self, outstanding: u8) -> Result<(), Refusal> {
        let allowed = self.slot().setup.max_dest_rd_atomic.load(Relaxed);
        if outstanding > allowed {
            Err(self.fail(Fault::ReadDepth {
                outstanding,
                allowed,
            }))
        } else {
            Ok(())
        }
    }

    /// Pins the target of a one-sided request. An empty one has no key to check.
    #[inline]
    fn open(&self, remote: Remote, len: u32, needs: Access) -> Result<Option<Pinned<'a>>, Refusal> {
        if !self.slot().access().contains(needs) {
            return Err(provocation::explain(remote, Fault::QpAccess(needs).into()));
        }
        let open = || self.resources().host.open(self.key_use(remote, len, needs));
        (len > 0)
            .then(open)
            .transpose()
            .map_err(|error| provocation::explain(remote, self.explain(error, Fault::RemoteKey)))
    }

    #[inline]
    fn key_use(&self, remote: Remote, len: u32, needs: Access) -> KeyUse {
        let pd = self.resources().slot.setup.pd.load(Relaxed);
        Scope { pd, qpn: self.qpn }.remote(remote, len, needs)
    }
}
