//! The `ibv_wr_*` calls, which build a batch that is posted whole or not at all.
//!
//! Only `ibv_wr_complete` can fail, so the first error is kept for it.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Range;

use super::arguments::{argument, array};
use super::entry::{OrErrno, Void, ops_functions};
use super::faults::data_path_object;
use super::objects::{CObject, from_pointer};
use super::qp::QpObject;
use super::{post, window};
use softverbs_abi::*;
use softverbs_device::{Payload, Qp, WindowType};
use softverbs_model::injection::FaultableCall;

use softverbs_model::trace::Handle;
use softverbs_model::{
    Access, Atomic, Destination, Error, ImmOrInv, Key, MAX_SGE, Operation, Qpn, RemoteAddress,
    Result, SendFlags, SendRequest, Sge,
};
use softverbs_os::emergency_heap;
use softverbs_os::span::Span;

#[derive(Default)]
pub struct WrBatchCell(UnsafeCell<WrBatch>);

// SAFETY: it is used between `ibv_wr_start` and the batch's end, which hold the structure's mutex.
unsafe impl Sync for WrBatchCell {}

/// The vectors keep their room, so that a batch like the last allocates nothing.
#[derive(Default)]
struct WrBatch {
    requests: Vec<(SendRequest, BatchPayload)>,
    lists: Vec<Sge>,
    bytes: Vec<u8>,
    error: Option<Error>,
}

/// Where a request's payload lies in its batch.
enum BatchPayload {
    List(Range<usize>),
    Inline(Range<usize>),
}

impl WrBatch {
    fn last(&mut self) -> Result<&mut (SendRequest, BatchPayload)> {
        self.requests.last_mut().ok_or(Error::Invalid(
            "an ibv_wr_set_* call came before any operation",
        ))
    }

    fn set_list(&mut self, list: &[Sge]) -> Result<()> {
        let start = self.lists.len();
        self.last()?.1 = BatchPayload::List(start..start + list.len());
        emergency_heap::reserved(self.lists.try_reserve(list.len()))?;
        self.lists.extend_from_slice(list);
        Ok(())
    }

    /// # Safety
    /// The buffers can be read.
    unsafe fn set_inline(&mut self, qp: &Qp, buffers: &[ibv_data_buf]) -> Result<()> {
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
            // SAFETY: the caller's promise.
            let from = unsafe {
                post::inline_data(buffer.addr.expose_provenance() as u64, buffer.length as u32)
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

    fn post(&mut self, qp: &Qp) -> Result<()> {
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

    fn clear(&mut self) {
        self.requests.clear();
        self.lists.clear();
        self.bytes.clear();
        self.error = None;
    }
}

/// # Safety
/// The inline caller has followed `qp`, and this thread has begun a batch on it.
#[inline]
unsafe fn current_batch<'a>(qp: *mut ibv_qp_ex) -> Result<(&'a Qp, &'a mut WrBatch)> {
    // SAFETY: the caller's promise.
    unsafe { batch_of(from_pointer(qp.cast())?) }
}

/// # Safety
/// This thread has begun a batch on it.
#[inline]
#[expect(
    clippy::mut_from_ref,
    reason = "the structure's mutex makes it exclusive"
)]
unsafe fn batch_of(object: &CObject<QpObject>) -> Result<(&Qp, &mut WrBatch)> {
    // SAFETY: the caller's promise.
    unsafe {
        let batch = object.batch.as_ref().ok_or(Error::Invalid(
            "the QP was made without IBV_QP_INIT_ATTR_SEND_OPS_FLAGS",
        ))?;
        Ok((object.regular()?, &mut *batch.0.get()))
    }
}

/// Gives `?` a scope of its own.
#[inline]
fn try_block(step: impl FnOnce() -> Result<()>) -> Result<()> {
    step()
}

/// Defines the calls that change the batch. A body has `qp` and `batch`, and may use the program's pointers.
macro_rules! wr_builders {
    (|$c:ident, $qp:ident, $batch:ident| $(fn $name:ident($($arg:ident: $type:ty),*) $body:block)*) => {
        ops_functions!($(
            #[allow(unused_variables, reason = "few steps need the QP")]
            fn $name($c: *mut ibv_qp_ex, $($arg: $type),*) -> Void {
                // SAFETY: the program calls this inside a batch, with valid arguments.
                unsafe {
                    let ($qp, $batch) = current_batch($c)?;
                    if let Err(error) = try_block(|| $body) {
                        $batch.error.get_or_insert(error);
                    }
                }
                Ok(())
            }
        )*);

        pub const WR_OPS: ibv_qp_ex = ibv_qp_ex {
            $($name: Some($name),)*
            wr_start: Some(ibv_wr_start),
            wr_complete: Some(ibv_wr_complete),
            wr_abort: Some(ibv_wr_abort),
            ..Zero::ZERO
        };
    };
}

/// Begins a request, with the id and flags that the program has stored.
///
/// # Safety
/// As for [`open`].
#[inline]
unsafe fn add_request(c: *mut ibv_qp_ex, batch: &mut WrBatch, operation: Operation) -> Result<()> {
    // SAFETY: the caller's promise.
    let (id, flags) = unsafe { ((*c).wr_id, SendFlags::from_bits_truncate((*c).wr_flags)) };
    emergency_heap::reserved(batch.requests.try_reserve(1))?;
    batch.requests.push((
        SendRequest {
            id,
            operation,
            flags,
            destination: Destination::Connected,
        },
        BatchPayload::List(0..0),
    ));
    Ok(())
}

fn remote_address(rkey: u32, address: u64) -> RemoteAddress {
    RemoteAddress {
        address,
        rkey: Key(rkey),
    }
}

fn flush(at: RemoteAddress, len: usize, placement: u8, level: u8) -> Result<Operation> {
    Error::check_range(
        "the flush type",
        placement,
        1,
        (IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT).into(),
    )?;
    Error::check_range("the flush level", level, 0, IBV_FLUSH_MR.into())?;
    let len = u32::try_from(len)
        .map_err(|_| Error::Invalid("a flush covers less than 4 GiB, or the whole region"));
    let placement = Access::from_bits_truncate(u32::from(placement) * Access::FLUSH_GLOBAL.bits());
    Ok(Operation::Flush {
        at,
        len: (level == IBV_FLUSH_RANGE).then_some(len).transpose()?,
        placement,
    })
}

wr_builders! {
    |c, qp, batch|
    fn wr_send() { add_request(c, batch, Operation::Send(ImmOrInv::None)) }
    fn wr_send_imm(immediate: be32) { add_request(c, batch, Operation::Send(ImmOrInv::Immediate(immediate))) }
    fn wr_send_inv(rkey: u32) { add_request(c, batch, Operation::Send(ImmOrInv::Invalidate(Key(rkey)))) }
    fn wr_send_tso(header: *mut c_void, len: u16, mss: u16) { Err(Error::Unsupported("segmentation offload")) }
    fn wr_rdma_read(rkey: u32, address: u64) { add_request(c, batch, Operation::Read { from: remote_address(rkey, address) }) }
    fn wr_rdma_write(rkey: u32, address: u64) {
        add_request(c, batch, Operation::Write { to: remote_address(rkey, address), immediate: None })
    }
    fn wr_rdma_write_imm(rkey: u32, address: u64, immediate: be32) {
        add_request(c, batch, Operation::Write { to: remote_address(rkey, address), immediate: Some(immediate) })
    }
    fn wr_atomic_cmp_swp(rkey: u32, address: u64, compare: u64, swap: u64) {
        add_request(c, batch, Operation::Atomic { at: remote_address(rkey, address), atomic: Atomic::CompareSwap { compare, swap } })
    }
    fn wr_atomic_fetch_add(rkey: u32, address: u64, addend: u64) {
        add_request(c, batch, Operation::Atomic { at: remote_address(rkey, address), atomic: Atomic::FetchAdd(addend) })
    }
    fn wr_atomic_write(rkey: u32, address: u64, word: *const c_void) {
        let bytes = *argument(word.cast(), "atomic_wr")?;
        add_request(c, batch, Operation::AtomicWrite { to: remote_address(rkey, address), bytes })
    }
    fn wr_flush(rkey: u32, address: u64, len: usize, placement: u8, level: u8) {
        add_request(c, batch, flush(remote_address(rkey, address), len, placement, level)?)
    }
    fn wr_bind_mw(mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) {
        add_request(c, batch, window::bind(mw, WindowType::Two, Key(rkey), argument(info, "bind_info")?)?)
    }
    fn wr_local_inv(rkey: u32) { add_request(c, batch, Operation::LocalInvalidate(Key(rkey))) }
    fn wr_set_ud_addr(ah: *mut ibv_ah, qpn: u32, qkey: u32) {
        batch.last()?.0.destination = post::ud_destination(ah, qpn, qkey)?;
        Ok(())
    }
    fn wr_set_xrc_srqn(number: u32) {
        batch.last()?.0.destination = Destination::Srq(Qpn::new(number));
        Ok(())
    }
    fn wr_set_sge(lkey: u32, addr: u64, length: u32) { batch.set_list(&[Sge { addr, length, lkey: Key(lkey) }]) }
    fn wr_set_sge_list(count: usize, list: *const ibv_sge) {
        batch.set_list(array(list, count as i64, MAX_SGE as u32, Quantity::NumSge)?)
    }
    fn wr_set_inline_data(addr: *mut c_void, length: usize) { batch.set_inline(qp, &[ibv_data_buf { addr, length }]) }
    fn wr_set_inline_data_list(count: usize, list: *const ibv_data_buf) {
        batch.set_inline(qp, array(list, count as i64, u32::MAX, "num_buf")?)
    }
}

/// Ends the batch after `finish`, and lets the next thread begin one.
///
/// # Safety
/// As for [`batch_of`].
#[inline]
unsafe fn end_batch(
    object: &CObject<QpObject>,
    finish: impl FnOnce(&Qp, &mut WrBatch) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let ((qp, batch), c) = (batch_of(object)?, object.c());
        let finished =
            finish(qp, batch).inspect_err(|error| post::report_failed_queue(Handle::of(c), error));
        batch.clear();
        libc::pthread_mutex_unlock(&raw mut (*c).qp_base.mutex);
        finished
    }
}

ops_functions!(
    fn ibv_wr_start(c: *mut ibv_qp_ex) -> Void {
        // SAFETY: the inline caller has followed the pointer.
        unsafe {
            if from_pointer::<QpObject>(c.cast())?.batch.is_some() {
                libc::pthread_mutex_lock(&raw mut (*c).qp_base.mutex);
            }
        }
        Ok(())
    }

    fn ibv_wr_complete(c: *mut ibv_qp_ex) -> OrErrno {
        // SAFETY: the program calls this to end a batch.
        unsafe {
            match data_path_object::<QpObject>(
                c.cast(),
                const { FaultableCall::of("ibv_wr_complete") },
            ) {
                Ok(object) => end_batch(object, |qp, batch| batch.post(qp)),
                Err(error) => end_batch(from_pointer(c.cast())?, |_, _| Err(error)),
            }
        }
    }

    fn ibv_wr_abort(c: *mut ibv_qp_ex) -> Void {
        // SAFETY: the program calls this to end a batch.
        unsafe { end_batch(from_pointer(c.cast())?, |_, _| Ok(())) }
    }
);
