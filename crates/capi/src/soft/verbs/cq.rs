//! Completion queues.

use std::sync::Arc;

use super::inherited::find_or_reopen;
use crate::soft::entry::{exported, ops_functions};
use crate::soft::faults::data_path_object;
use crate::soft::objects::queues::{CqObject, CurrentCqe};
use crate::soft::objects::table::{self, CObject, find, find_optional};
use crate::support::arguments::unsigned;
use crate::support::convention::{OrErrno, OrNegative, OrNull};
use softverbs_abi::*;
use softverbs_device::{Channel, CqOptions};
use softverbs_model::injection::FaultableCall;
use softverbs_model::{Error, Result};

/// Creates a CQ. `base` has the program's context, channel and `cq_context`, and any extended functions.
pub(crate) fn create(base: ibv_cq_ex, options: CqOptions<'_>) -> Result<Arc<CObject<CqObject>>> {
    let (opened, channel) = (
        find_or_reopen(base.context)?,
        find_optional::<Arc<Channel>>(base.channel)?,
    );
    let cq = opened.session.create_cq(CqOptions {
        channel: channel.as_deref().map(|channel| &channel.inner),
        ..options
    })?;
    let queue = CqObject {
        cq,
        lid: opened.context.device.adapter.port.lid(),
        current: CurrentCqe::default(),
    };
    let object = table::insert(base.context, queue, |_, handle| ibv_cq_ex {
        handle,
        cqe: options.depth as c_int,
        ..base
    });
    object
        .cq
        .source
        .set_tag(object.public().expose_provenance());
    Ok(object)
}

exported!(
    fn ibv_create_cq(
        context: *mut ibv_context,
        depth: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        vector: c_int,
    ) -> OrNull<*mut ibv_cq> {
        let options = CqOptions {
            depth: unsigned(depth, "cqe")?,
            vector: unsigned(vector, "comp_vector")?,
            ..CqOptions::default()
        };
        Ok(create(
            ibv_cq_ex {
                context,
                channel,
                cq_context,
                ..Zero::ZERO
            },
            options,
        )?
        .public())
    }

    fn ibv_resize_cq(cq: *mut ibv_cq, depth: c_int) -> OrErrno {
        let found = find::<CqObject>(cq)?;
        found.cq.resize(unsigned(depth, "cqe")?)?;
        // SAFETY: the C structure is a part of `found`, which we hold.
        unsafe { (*found.public()).cqe = depth };
        Ok(())
    }

    fn ibv_destroy_cq(cq: *mut ibv_cq) -> OrErrno {
        table::destroy::<CqObject>(cq)
    }
);

ops_functions!(
    fn ibv_poll_cq(cq: *mut ibv_cq, room: c_int, entries: *mut ibv_wc) -> OrNegative<c_int> {
        // SAFETY: the inline caller has followed the pointer.
        let (queue, room) = (
            unsafe {
                data_path_object::<CqObject>(cq, const { FaultableCall::of("ibv_poll_cq") })
            }?,
            unsigned(room, "num_entries")?,
        );
        if entries.is_null() && room > 0 {
            return Err(Error::Null("wc"));
        }
        let count = queue.cq.poll(room as usize, |index, completion| {
            let entry = ibv_wc {
                wr_id: completion.id,
                status: completion.status as u32,
                opcode: completion.opcode as u32,
                byte_len: completion.len,
                imm_data: completion.immediate,
                qp_num: completion.qpn.get(),
                src_qp: completion.source.get(),
                wc_flags: completion.flags.bits().into(),
                slid: queue.lid,
                sl: completion.service_level,
                ..Zero::ZERO
            };
            // SAFETY: the program gave room for so many.
            unsafe { entries.add(index).write(entry) };
        });
        Ok(count as c_int)
    }

    fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> OrErrno {
        // SAFETY: the inline caller has followed the pointer.
        unsafe {
            data_path_object::<CqObject>(cq, const { FaultableCall::of("ibv_req_notify_cq") })
        }?
        .cq
        .arm(solicited_only != 0);
        Ok(())
    }
);
