//! What the findings about failed verbs calls have in common.

use crate::check::draft::Draft;
use softverbs_model::Error;
use softverbs_model::trace::Handle;
use softverbs_os::stack::CallSite;

/// A call that has failed.
pub struct FailedCall<'a> {
    pub function: &'static str,
    pub error: &'a Error,
    /// The object that the call was made on.
    pub target: Handle,
    pub site: &'a CallSite,
}

/// The groups of verbs that have rules of their own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    Post,
    ModifyQp,
    RegisterMr,
    Other,
}

impl FailedCall<'_> {
    pub fn kind(&self) -> CallKind {
        match self.function {
            "ibv_post_send" | "ibv_post_recv" | "ibv_post_srq_recv" | "ibv_wr_complete" => {
                CallKind::Post
            }
            "ibv_modify_qp" => CallKind::ModifyQp,
            "ibv_reg_mr" | "ibv_reg_mr_iova" | "ibv_reg_mr_iova2" | "ibv_reg_mr_ex"
            | "ibv_rereg_mr" => CallKind::RegisterMr,
            _ => CallKind::Other,
        }
    }

    pub fn is_post(&self) -> bool {
        self.kind() == CallKind::Post
    }

    /// Adds the failed call's stack to a draft, and the errno that an adapter would return.
    pub fn blame(&self, draft: Draft, about: impl ToString) -> Draft {
        let errno = match self.error.errno() {
            libc::ENOMEM => "ENOMEM",
            libc::EBUSY => "EBUSY",
            libc::EFAULT => "EFAULT",
            _ => "EINVAL",
        };
        let draft = draft.blame(
            about,
            if self.is_post() { "posted" } else { "called" },
            self.site,
        );
        match draft.hardware.is_empty() {
            true => draft.hardware(format!(
                "On an adapter, {} fails with {errno} and says no more.",
                self.function
            )),
            false => draft,
        }
    }
}
