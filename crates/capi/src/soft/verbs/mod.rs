//! The functions of libibverbs, in a file for each kind of object.

pub(crate) mod ah;
mod buffer;
mod cq;
mod cq_ex;
mod device;
mod dm;
mod domain;
mod events;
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

pub use self::{
    ah::*, buffer::*, cq::*, device::*, domain::*, events::*, fork::*, kern::*, mr::*, qp::*,
    qp_state::*, query::*, rates::*, srq::*, strings::*, unsupported::*,
};
