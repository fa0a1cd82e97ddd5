//! The extended polling API: `ibv_start_poll` and its readers.

use std::time::SystemTime;

use super::cq;
use super::inherited::find_or_reopen;
use crate::soft::entry::ops_functions;
use crate::soft::faults::data_path_object;
use crate::soft::objects::memory::find_pd;
use crate::soft::objects::queues::CqObject;
use crate::soft::objects::table::{CObject, from_pointer};
use crate::support::arguments::{argument, check_mask};
use crate::support::convention::{OrEnoent, OrNull, OrZero, Void};
use softverbs_abi::*;
use softverbs_device::CqOptions;
use softverbs_model::injection::FaultableCall;
use softverbs_model::profile::require;
use softverbs_model::{Error, Result};
use softverbs_os::clock;

const TIMESTAMPS: u64 =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

/// # Safety
/// `cq` is the pointer that the inline caller has just followed.
#[inline]
unsafe fn queue<'a>(cq: *mut ibv_cq_ex) -> Result<&'a CObject<CqObject>> {
    // SAFETY: the inline caller has followed `cq`, so it is a live CQ.
    unsafe { from_pointer(cq.cast()) }
}

/// Moves to the next completion, if there is one.
///
/// # Safety
/// The caller holds the structure's mutex.
unsafe fn advance(queue: &CObject<CqObject>) -> bool {
    let found = queue.cq.poll(1, |_, completion| {
        queue.current.0.set(*completion);
        // SAFETY: the mutex gives these members to this thread.
        unsafe {
            ((*queue.c()).wr_id, (*queue.c()).status) = (completion.id, completion.status as u32)
        };
    });
    found == 1
}

macro_rules! readers {
    ($($name:ident -> $type:ty = |$queue:pat_param, $completion:pat_param| $value:expr;)*) => {
        ops_functions!($(
            fn $name(cq: *mut ibv_cq_ex) -> OrZero<$type> {
                // SAFETY: the inline caller has followed the pointer.
                let queue = unsafe { queue(cq) }?;
                let ($queue, $completion) = (queue, queue.current.0.get());
                Ok($value)
            }
        )*);

        const READERS: ibv_cq_ex = ibv_cq_ex { $($name: Some($name),)* ..Zero::ZERO };
    };
}

readers! {
    read_opcode -> u32 = |_, completion| completion.opcode as u32;
    read_vendor_err -> u32 = |_, _| 0;
    read_byte_len -> u32 = |_, completion| completion.len;
    read_imm_data -> be32 = |_, completion| completion.immediate;
    read_qp_num -> u32 = |_, completion| completion.qpn.get();
    read_src_qp -> u32 = |_, completion| completion.source.get();
    read_wc_flags -> u32 = |_, completion| completion.flags.bits().into();
    read_slid -> u32 = |queue, _| queue.lid.into();
    read_sl -> u8 = |_, completion| completion.service_level;
    read_dlid_path_bits -> u8 = |_, _| 0;
    read_completion_ts -> u64 = |_, completion| completion.timestamp;
    read_completion_wallclock_ns -> u64 = |_, completion| wall_clock(completion.timestamp);
}

fn wall_clock(timestamp: u64) -> u64 {
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_nanos() as u64;
    now.wrapping_sub(clock().wrapping_sub(timestamp))
}

ops_functions!(
    fn ibv_create_cq_ex(
        context: *mut ibv_context,
        attr: *mut ibv_cq_init_attr_ex,
    ) -> OrNull<*mut ibv_cq_ex> {
        // SAFETY: the program gave the structure.
        let attr = unsafe { argument(attr, "cq_attr") }?;
        if attr.comp_mask & !(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) != 0 {
            return Err(Error::Unknown {
                what: "comp_mask",
                value: attr.comp_mask,
            });
        }
        let flags = if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 {
            0
        } else {
            attr.flags
        };
        check_mask(
            flags,
            IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
            "this set of flags",
        )?;
        check_mask(
            attr.wc_flags,
            IBV_WC_STANDARD_FLAGS | TIMESTAMPS,
            "reading a VLAN, a flow tag or tag matching information",
        )?;
        let features = find_or_reopen(context)?.context.device.profile().features;
        require!(features.extended_polling, "an extended CQ")?;
        require!(
            features.timestamps || attr.wc_flags & TIMESTAMPS == 0,
            "a timestamp"
        )?;
        let parent = (attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0)
            .then(|| find_pd(attr.parent_domain))
            .transpose()?;
        let options = CqOptions {
            depth: attr.cqe,
            vector: attr.comp_vector,
            channel: None,
            parent: parent.as_ref().map(|(pd, _)| &**pd),
            has_timestamps: attr.wc_flags & TIMESTAMPS != 0,
            ignores_overrun: flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0,
        };
        let base = ibv_cq_ex {
            context,
            channel: attr.channel,
            cq_context: attr.cq_context,
            start_poll: Some(ibv_start_poll),
            next_poll: Some(ibv_next_poll),
            end_poll: Some(ibv_end_poll),
            ..READERS
        };
        Ok(cq::create(base, options)?.c())
    }

    fn ibv_start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> OrEnoent {
        // SAFETY: the inline caller has followed the pointer, and the program gave any attributes.
        unsafe {
            let queue = data_path_object(cq.cast(), const { FaultableCall::of("ibv_start_poll") })?;
            Error::check_range(
                "comp_mask",
                attr.as_ref().map_or(0, |attr| attr.comp_mask),
                0,
                0,
            )?;
            libc::pthread_mutex_lock(&raw mut (*cq).mutex);
            let found = advance(queue);
            if !found {
                libc::pthread_mutex_unlock(&raw mut (*cq).mutex);
            }
            Ok(found)
        }
    }

    fn ibv_next_poll(cq: *mut ibv_cq_ex) -> OrEnoent {
        // SAFETY: it may be called only after `ibv_start_poll` has succeeded.
        unsafe {
            Ok(advance(data_path_object(
                cq.cast(),
                const { FaultableCall::of("ibv_next_poll") },
            )?))
        }
    }

    fn ibv_end_poll(cq: *mut ibv_cq_ex) -> Void {
        // SAFETY: as for `ibv_next_poll`.
        unsafe { libc::pthread_mutex_unlock(&raw mut (*cq).mutex) };
        Ok(())
    }
);
