//! What an XRC domain's arena holds of each target QP.

pub mod checkpoint;
pub mod spool;
