//! The functions of librdmacm. [`softverbs_device::cm`] plays the kernel's part. The rest of what
//! librdmacm does is here: synchronous ids, and calling the verbs to make and connect an id's QP.

mod addrinfo;
mod blocking;
mod channel;
mod connect;
mod delivery;
mod endpoint;
mod events;
mod id;
mod library;
mod multicast;
mod object;
mod qp;
mod qp_state;
mod rsocket;
pub mod sockaddr;
mod synchronous;
mod verbs;

pub use channel::{ChannelTable, CmaChannel};
pub use delivery::CmaEvent;
pub(crate) use library::CmaDevice;
pub use object::CmaId;

/// The C functions of this folder.
pub mod functions {
    pub use super::{
        addrinfo::*, connect::*, endpoint::*, events::*, id::*, library::*, multicast::*, qp::*,
        qp_state::*, rsocket::*,
    };
}
