//! The object behind a program's `rdma_cm_event` pointer.

use std::sync::Arc;

use super::device::CmaDevice;
use softverbs_abi::*;
use softverbs_device::cm::Receipt;

#[repr(C)]
pub struct CmaEvent {
    pub public: rdma_cm_event,
    pub cma_device: Arc<CmaDevice>,
    pub _data: Vec<u8>,
    pub _receipt: Receipt,
}
