//! What every C function needs, whichever object it is about.

pub mod arguments;
pub mod convention;
pub mod decode;
pub mod failures;
pub mod guard;
pub mod per_process;
pub mod sockaddr;
