//! The functions of librdmacm. [`crate::device::cm`] plays the kernel's part. The rest of what
//! librdmacm does is here: synchronous ids, and calling the verbs to make and connect an id's QP.

mod addrinfo;
mod blocking;
mod connect;
mod endpoint;
mod events;
mod id;
mod library;
mod multicast;
mod object;
mod qp;
mod rsocket;
mod sockaddr;
mod verbs;

pub use events::CmEvent;
pub use library::Library;
pub use object::{CmChannel, CmId};
