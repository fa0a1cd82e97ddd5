//! The objects behind the pointers that librdmacm gives a program. The types are named after its own
//! `cma_device`, `cma_id_private` and `cma_event`.

pub mod addrinfo;
pub mod channel;
pub mod device;
pub mod event;
pub mod id;
