//! Atomic writes and flushes, which only the `ibv_wr_*` calls can post.

use super::encode::check_word;
use super::{QpInner, SendQueue};
use crate::api::sys::{check_ptr, check_status};
use crate::api::transport::Transport;
use crate::api::work::{Action, Memory, Work};
use crate::api::{Error, Request, Result};
use softverbs_abi::{IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE};
use softverbs_model::SendFlags;

impl SendQueue {
    /// Posts an atomic write or a flush. The caller has submitted all staged work.
    #[cold]
    pub(super) fn post_placement<T: Transport>(
        &mut self,
        qp: &QpInner,
        request: &Request<'_, T>,
    ) -> Result<()> {
        self.check_room(qp)?;
        let lacking = || Error::invalid("placement_operations", "were not asked of the builder");
        if !qp.options.has_placement {
            return Err(lacking());
        }
        let len = match request.action {
            Action::AtomicWrite(to, _) => check_word(to).map(|()| 8)?,
            Action::Flush(range) => {
                Error::check("the length of the flush", range.len(), u32::MAX).map(|()| 0)?
            }
            _ => unreachable!("the others are chained"),
        };
        let (wr_id, flags) = (self.queue.wr_id().to_c(), self.signal(request.flags));
        let work = Work {
            id: request.id,
            memory: Memory::None,
            keep_alive: None,
            len,
            operation: request.action.operation(),
            wants_completion: request.flags.contains(SendFlags::SIGNALED),
        };
        // SAFETY: the QP is live, and was created with these two operations. `&mut self` excludes
        // other posters, and `check_room` has succeeded. If `ibv_wr_complete` fails, the device has
        // taken nothing.
        unsafe {
            let extend = qp.pd().device().verbs().ibv_qp_to_qp_ex;
            let qp = check_ptr("ibv_qp_to_qp_ex", extend(qp.as_ptr()))?.as_ptr();
            let functions = (
                (*qp).wr_start,
                (*qp).wr_atomic_write,
                (*qp).wr_flush,
                (*qp).wr_complete,
            );
            let (Some(start), Some(atomic_write), Some(flush), Some(complete)) = functions else {
                return Err(lacking());
            };
            self.queue.writer.stage(work);
            self.queue.writer.publish();
            start(qp);
            ((*qp).wr_id, (*qp).wr_flags) = (wr_id, flags);
            match request.action {
                Action::AtomicWrite(to, value) => {
                    atomic_write(qp, to.key(), to.address(), (&raw const value).cast());
                }
                Action::Flush(range) => {
                    let (key, address, len) = (range.key(), range.address(), range.len() as usize);
                    flush(qp, key, address, len, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
                }
                _ => {}
            }
            check_status("ibv_wr_complete", complete(qp)).inspect_err(|_| {
                self.queue.writer.unpublish(1);
                self.queue.writer.unstage();
            })
        }
    }
}
