//! The requests that the `ibv_wr_*` calls collect on a QP, until `ibv_wr_complete` posts them.

use std::cell::UnsafeCell;
use std::ops::Range;

use crate::support::arguments::inline_data;
use softverbs_abi::*;
use softverbs_device::{Payload, Qp};
use softverbs_model::{Destination, Error, Result, SendRequest, Sge};
use softverbs_os::emergency_heap;
use softverbs_os::span::Span;

#[derive(Default)]
pub struct WrBatchCell(pub UnsafeCell<WrBatch>);

// SAFETY: the batch is used only between `ibv_wr_start` and the batch's end, while the QP's mutex is held.
unsafe impl Sync for WrBatchCell {}

/// The vectors keep their capacity, so that a batch of the same size as the last allocates nothing.
#[derive(Default)]
pub struct WrBatch {
    requests: Vec<(SendRequest, BatchPayload)>,
    lists: Vec<Sge>,
    bytes: Vec<u8>,
    pub error: Option<Error>,
}

/// Where a request's payload lies in its batch.
enum BatchPayload {
    List(Range<usize>),
    Inline(Range<usize>),
}

impl WrBatch {
    /// Appends a request that has no payload yet.
    #[inline]
    pub fn push(&mut self, request: SendRequest) -> Result<()> {
        emergency_heap::reserved(self.requests.try_reserve(1))?;
        self.requests.push((request, BatchPayload::List(0..0)));
        Ok(())
    }

    pub fn set_destination(&mut self, destination: Destination) -> Result<()> {
        self.last()?.0.destination = destination;
        Ok(())
    }

    fn last(&mut self) -> Result<&mut (SendRequest, BatchPayload)> {
        self.requests.last_mut().ok_or(Error::Invalid(
            "an ibv_wr_set_* call came before any operation",
        ))
    }

    pub fn set_list(&mut self, list: &[Sge]) -> Result<()> {
        let start = self.lists.len();
        self.last()?.1 = BatchPayload::List(start..start + list.len());
        emergency_heap::reserved(self.lists.try_reserve(list.len()))?;
        self.lists.extend_from_slice(list);
        Ok(())
    }

    /// # Safety
    /// The buffers can be read.
    pub unsafe fn set_inline(&mut self, qp: &Qp, buffers: &[ibv_data_buf]) -> Result<()> {
        qp.admit(&self.last()?.0.operation, 0)?;
        if !self.last()?.0.operation.gathers() {
            return Err(Error::Invalid(
                "only a send or a write can have inline data",
            ));
        }
        let len = buffers
            .iter()
            .fold(0usize, |sum, buffer| sum.saturating_add(buffer.length));
        qp.capacities.check_inline(len)?;
        let start = self.bytes.len();
        emergency_heap::reserved(self.bytes.try_reserve(len))?;
        for buffer in buffers {
            let at = self.bytes.len();
            self.bytes.resize(at + buffer.length, 0);
            // SAFETY: the caller guarantees that each buffer can be read.
            let from = unsafe {
                inline_data(buffer.addr.expose_provenance() as u64, buffer.length as u32)
            }?;
            from.bytes().copy_to(Span::from(&mut self.bytes[at..]));
        }
        self.last()?.1 = BatchPayload::Inline(start..start + len);
        Ok(())
    }

    fn for_each_request(
        &self,
        mut visit: impl FnMut(&SendRequest, Payload<'_>) -> Result<()>,
    ) -> Result<()> {
        self.requests
            .iter()
            .try_for_each(|(request, data)| match data {
                BatchPayload::List(range) => {
                    visit(request, Payload::Registered(&self.lists[range.clone()]))
                }
                BatchPayload::Inline(range) => visit(
                    request,
                    Payload::Inline(Span::from(&self.bytes[range.clone()]).bytes()),
                ),
            })
    }

    pub fn post(&mut self, qp: &Qp) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)?;
        let mut poster = qp.poster();
        poster.check_room(self.requests.len())?;
        self.for_each_request(|request, payload| {
            if let Payload::Registered(list) = payload {
                qp.admit(&request.operation, list.len())?;
            }
            poster.check(request, &payload)
        })?;
        self.for_each_request(|request, payload| {
            let posted = payload
                .piece()
                .and_then(|piece| poster.post_fast(request, piece));
            posted.unwrap_or_else(|| poster.post_checked(request, payload));
            Ok(())
        })
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.lists.clear();
        self.bytes.clear();
        self.error = None;
    }
}
