//! What every finding about a refused call has in common.

use crate::check::draft::Draft;
use softverbs_model::Error;
use softverbs_model::trace::Handle;
use softverbs_os::stack::CallSite;

/// A call that has failed.
pub struct Refusal<'a> {
    pub function: &'static str,
    pub error: &'a Error,
    /// The last object that it named.
    pub subject: Handle,
    pub site: &'a CallSite,
}

impl Refusal<'_> {
    pub fn is_post(&self) -> bool {
        self.function.starts_with("ibv_post_") || self.function == "ibv_wr_complete"
    }

    /// Completes a draft with the call, and what an adapter returns.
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
