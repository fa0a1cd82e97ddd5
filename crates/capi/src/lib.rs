//! The C functions. They translate arguments and results, and decide nothing.

#![allow(
    clippy::missing_safety_doc,
    reason = "the contract of each function is its man page"
)]

mod address;
mod arguments;
mod batch;
mod buffer;
mod checker;
mod cm;
mod context;
mod cq;
mod cq_ex;
mod device_memory;
mod domain;
mod entry;
mod events;
mod faults;
mod fork;
pub mod functions;
mod hooks;
mod kern;
pub mod linked;
mod listed;
mod objects;
mod post;
mod process;
mod qp;
mod qp_state;
mod query;
mod rates;
mod region;
mod send_ops;
mod srq;
mod strings;
mod sysfs;
mod tested;
mod unsupported;
mod window;

pub use checker::finish_checking;

pub use unsupported::refuse_provider_call;
