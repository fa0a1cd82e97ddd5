//! The C functions. They translate arguments and results, and decide nothing.

mod address;
#[cfg(all(shared_object, target_env = "gnu"))]
mod allocator;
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
mod hooks;
mod kern;
#[cfg(not(shared_object))]
pub mod linked;
mod listed;
mod objects;
mod post;
mod private;
mod process;
mod qp;
mod qp_state;
mod query;
mod rates;
mod region;
mod srq;
mod strings;
mod sysfs;
#[cfg(not(shared_object))]
mod tested;
mod unsupported;
mod window;
