//! The functions of librdmacm. [`crate::device::cm`] plays the kernel's part. The rest of what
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

pub use channel::{Channels, CmChannel};
pub use delivery::CmEvent;
pub use library::Library;
pub use object::CmId;

/// What a Rust program calls.
#[cfg(not(shared_object))]
pub(super) mod linked {
    pub(crate) use super::{connect::*, events::*, id::*, qp_state::rdma_init_qp_attr};
}
