//! The `ibv_wr_*` calls, which build a batch that is posted whole or not at all.
//!
//! Only `ibv_wr_complete` can fail, so the first error is kept for it.

use super::post;
use crate::soft::entry::ops_functions;
use crate::soft::faults::data_path_object;
use crate::soft::objects::batch::WrBatch;
use crate::soft::objects::queues::QpObject;
use crate::soft::objects::table::{CObject, from_pointer};
use crate::support::arguments::{argument, array};
use crate::support::convention::{OrErrno, Void};
use crate::support::decode::{bind, flush, remote_address};
use softverbs_abi::*;
use softverbs_device::Qp;
use softverbs_model::injection::FaultableCall;

use softverbs_model::{
    Atomic, Destination, Error, ImmOrInv, Key, MAX_SGE, Operation, Qpn, Quantity, Result,
    SendFlags, SendRequest, Sge,
};

/// # Safety
/// The inline caller has followed `qp`, and this thread has begun a batch on it.
#[inline]
unsafe fn current_batch<'a>(qp: *mut ibv_qp_ex) -> Result<(&'a Qp, &'a mut WrBatch)> {
    // SAFETY: the caller guarantees that the QP is live, and that this thread has begun a batch on it.
    unsafe { batch_of(from_pointer(qp.cast())?) }
}

/// # Safety
/// This thread has begun a batch on the QP.
#[inline]
#[expect(
    clippy::mut_from_ref,
    reason = "the structure's mutex makes it exclusive"
)]
unsafe fn batch_of(object: &CObject<QpObject>) -> Result<(&Qp, &mut WrBatch)> {
    // SAFETY: this thread has begun a batch, so it holds the QP's mutex, and no other thread uses the
    // batch.
    unsafe {
        let batch = object.batch.as_ref().ok_or(Error::Invalid(
            "the QP was made without IBV_QP_INIT_ATTR_SEND_OPS_FLAGS",
        ))?;
        Ok((object.regular()?, &mut *batch.0.get()))
    }
}

/// Runs a closure at once, so that `?` can be used in a function that returns nothing.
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
/// As for [`current_batch`].
#[inline]
unsafe fn add_request(c: *mut ibv_qp_ex, batch: &mut WrBatch, operation: Operation) -> Result<()> {
    // SAFETY: the caller guarantees the QP, in which this thread has stored these members.
    let (id, flags) = unsafe { ((*c).wr_id, SendFlags::from_bits_truncate((*c).wr_flags)) };
    batch.push(SendRequest {
        id,
        operation,
        flags,
        destination: Destination::Connected,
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
        add_request(c, batch, bind(mw, IBV_MW_TYPE_2, Key(rkey), argument(info, "bind_info")?)?)
    }
    fn wr_local_inv(rkey: u32) { add_request(c, batch, Operation::LocalInvalidate(Key(rkey))) }
    fn wr_set_ud_addr(ah: *mut ibv_ah, qpn: u32, qkey: u32) { batch.set_destination(post::ud_destination(ah, qpn, qkey)?) }
    fn wr_set_xrc_srqn(number: u32) { batch.set_destination(Destination::Srq(Qpn::new(number))) }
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
    // SAFETY: the caller guarantees that this thread has begun a batch, so it holds the QP's mutex.
    unsafe {
        let ((qp, batch), c) = (batch_of(object)?, object.c());
        let finished = finish(qp, batch);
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
