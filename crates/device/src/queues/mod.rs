//! QPs, CQs and SRQs, and the responder that serves them.

pub mod cq;
pub mod qp;
pub mod receive_queue;
pub mod responder;
pub mod srq;
