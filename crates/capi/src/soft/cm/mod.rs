//! The functions of librdmacm. [`softverbs_device::cm`] plays the kernel's part. The rest of what
//! librdmacm does is here: synchronous ids, and calling the verbs to make and connect an id's QP.

mod addrinfo;
mod blocking;
mod connect;
mod delivery;
mod devices;
mod endpoint;
mod entry;
mod events;
mod id;
mod multicast;
pub(crate) mod objects;
mod qp;
mod qp_state;
mod rsocket;
mod synchronous;

use crate::intercept::{Cm, table_of};
use crate::with_cm;

pub use self::{
    addrinfo::*, connect::*, devices::*, endpoint::*, events::*, id::*, multicast::*, qp::*,
    qp_state::*, rsocket::*,
};

pub(super) static TABLE: Cm = with_cm!(table_of!(Cm));
