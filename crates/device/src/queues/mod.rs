//! QPs, CQs and SRQs, and the responder that serves them.

pub mod channel;
pub mod cq;
pub mod receive_queue;
pub mod responder;
pub mod srq;
pub mod staging;
