//! The functions of libibverbs, in a file for each kind of object.

pub(crate) mod ah;
mod buffer;
mod cq;
mod cq_ex;
mod device;
mod dm;
mod domain;
mod events;
pub(super) mod extended;
mod fork;
mod inherited;
mod kern;
mod mr;
mod mw;
mod post;
mod post_after_fork;
mod post_batch;
mod qp;
mod qp_state;
mod query;
mod rates;
mod send_ops;
mod srq;
mod strings;
mod unsupported;

use crate::intercept::verbs::with_verbs;
use crate::intercept::{Verbs, table_of};

pub use self::{
    ah::*, buffer::*, cq::*, device::*, domain::*, events::*, fork::*, kern::*, mr::*, qp::*,
    qp_state::*, query::*, rates::*, srq::*, strings::*, unsupported::*,
};

pub(super) static TABLE: Verbs = with_verbs!(table_of!(Verbs));

/// The verbs as programs reach them. librdmacm's functions call these, so that their calls are observed.
pub(super) fn table() -> &'static Verbs {
    if crate::intercept::is_observing() {
        &Verbs::OBSERVED
    } else {
        &TABLE
    }
}
