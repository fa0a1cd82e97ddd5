//! Validating a request, and encoding it as an `ibv_send_wr`.

use std::ffi::c_int;

use super::{QpInner, SendQueue};
use crate::api::memory::Scratch;
use crate::api::work::{Action, KeepAlive, Memory};
use crate::api::{Error, RemoteRegion, Result, Source};
use softverbs_abi::*;
use softverbs_model::Key;

impl SendQueue {
    /// Fills in `wr`, and appends its SGEs. Returns the length of the message, and the object that
    /// the WR points to.
    #[inline]
    pub(super) fn encode(
        &mut self,
        qp: &QpInner,
        action: Action<'_>,
        data: &Source<'_>,
        wr: &mut ibv_send_wr,
    ) -> Result<(u32, Option<KeepAlive>)> {
        let (pd, before) = (qp.pd(), self.queue.wr_list.sges.len());
        let mut keep_alive = None;
        let mut notify = |plain, with, immediate: Option<u32>| {
            wr.opcode = if immediate.is_some() { with } else { plain };
            wr.imm_data = immediate.unwrap_or(0).to_be();
        };
        let len = match action {
            Action::Send(immediate) => {
                notify(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, immediate);
                self.gather(qp, data, wr)?
            }
            Action::SendTo(to, immediate) => {
                notify(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, immediate);
                let (ud, handle) = to.to_c(pd)?;
                (wr.wr.ud, keep_alive) = (ud, Some(handle));
                self.gather(qp, data, wr)?
            }
            Action::SendInvalidating(key) => {
                (wr.opcode, wr.imm_data) = (IBV_WR_SEND_WITH_INV, key);
                self.gather(qp, data, wr)?
            }
            Action::Write(to, immediate) => {
                notify(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, immediate);
                wr.wr.rdma = rdma(to);
                let len = self.gather(qp, data, wr)?;
                Error::check("the length of the write", len, to.len())?;
                len
            }
            Action::Read(from) => {
                (wr.opcode, wr.wr.rdma) = (IBV_WR_RDMA_READ, rdma(from));
                let room = data
                    .memory
                    .scatter(pd, &mut self.queue.wr_list.sges, from.len())?;
                Error::check("the length of the read", from.len(), room)?;
                room
            }
            Action::FetchAdd(at, addend) => {
                wr.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
                self.atomic(qp, at, (addend, 0), wr)?
            }
            Action::CompareSwap(at, expected, new) => {
                wr.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
                self.atomic(qp, at, (expected, new), wr)?
            }
            Action::Bind(window, access) => {
                let Memory::Shared(slice) = &data.memory else {
                    unreachable!("a bind is made with a slice")
                };
                pd.check_owns("the window", window.pd())?;
                pd.check_owns("the memory", slice.location().0.pd())?;
                let (bind, objects) = window.rebind(slice, access);
                (wr.opcode, wr.bind_mw, keep_alive) = (IBV_WR_BIND_MW, bind, Some(objects));
                0
            }
            Action::Invalidate(window) => {
                pd.check_owns("the window", window.pd())?;
                (wr.opcode, wr.imm_data, keep_alive) =
                    (IBV_WR_LOCAL_INV, window.key(), Some(window.keep_alive()));
                0
            }
            Action::AtomicWrite(..) | Action::Flush(_) => unreachable!("these are not chained"),
        };
        let count = self.queue.wr_list.sges.len() - before;
        Error::check("segments", count, qp.options.segments)?;
        Error::check("the length of the message", len, self.max_message)?;
        wr.num_sge = count as c_int;
        Ok((len as u32, keep_alive))
    }

    #[inline]
    fn gather(&mut self, qp: &QpInner, data: &Source<'_>, wr: &mut ibv_send_wr) -> Result<u64> {
        if data.inline.is_empty() {
            return data.memory.gather(qp.pd(), &mut self.queue.wr_list.sges);
        }
        Error::check("inline", data.inline.len(), self.max_inline)?;
        wr.send_flags = IBV_SEND_INLINE;
        self.queue.wr_list.sges.push(inline_sge(data.inline));
        Ok(data.inline.len() as u64)
    }

    fn atomic(
        &mut self,
        qp: &QpInner,
        at: RemoteRegion,
        (compare_add, swap): (u64, u64),
        wr: &mut ibv_send_wr,
    ) -> Result<u64> {
        check_word(at)?;
        let ring = self.queue.writer.ring();
        let results = match ring.results.get() {
            Some(results) => results,
            None if !qp.pd().device().limits().has_atomics => {
                return Err(Error::invalid("the device", "has no atomic operations"));
            }
            None => {
                let results = Scratch::new(qp.pd(), ring.slots())?;
                ring.results.get_or_init(|| results)
            }
        };
        self.queue
            .wr_list
            .sges
            .push(results.sge(ring.index(self.queue.writer.next())));
        wr.wr.atomic = ibv_send_wr_atomic {
            remote_addr: at.address(),
            compare_add,
            swap,
            rkey: at.key(),
        };
        Ok(8)
    }
}

#[inline]
pub fn inline_sge(bytes: &[u8]) -> ibv_sge {
    ibv_sge {
        addr: bytes.as_ptr().expose_provenance() as u64,
        length: bytes.len() as u32,
        lkey: Key(0),
    }
}

#[inline]
fn rdma(remote: RemoteRegion) -> ibv_send_wr_rdma {
    ibv_send_wr_rdma {
        remote_addr: remote.address(),
        rkey: remote.key(),
    }
}

pub fn check_word(at: RemoteRegion) -> Result<()> {
    Error::check("the length of the atomic", 8, at.len())?;
    match at.address() % 8 {
        0 => Ok(()),
        _ => Err(Error::invalid(
            "the remote address",
            "is not a multiple of 8",
        )),
    }
}
