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

pub use channel::{Channels, CmChannel};
pub use delivery::CmEvent;
pub use library::Library;
pub use object::CmId;

/// What a Rust program calls.
pub(super) mod linked {
    pub use super::connect::{
        rdma_accept, rdma_connect, rdma_disconnect, rdma_establish, rdma_reject,
    };
    pub use super::events::{
        rdma_ack_cm_event, rdma_create_event_channel, rdma_destroy_event_channel, rdma_get_cm_event,
    };
    pub use super::id::{
        rdma_bind_addr, rdma_create_id, rdma_destroy_id, rdma_listen, rdma_resolve_addr,
        rdma_resolve_route, rdma_set_option,
    };
    pub use super::qp_state::rdma_init_qp_attr;
}
