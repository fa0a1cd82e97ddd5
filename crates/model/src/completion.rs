//! Work completions.

use super::Qpn;

numbered! {
    /// The status of a work completion, as in `enum ibv_wc_status`.
    #[derive(Default)]
    pub enum Status {
        #[default]
        Success = 0 => "IBV_WC_SUCCESS",
        LocalLength = 1 => "IBV_WC_LOC_LEN_ERR",
        LocalQpOperation = 2 => "IBV_WC_LOC_QP_OP_ERR",
        LocalProtection = 4 => "IBV_WC_LOC_PROT_ERR",
        Flushed = 5 => "IBV_WC_WR_FLUSH_ERR",
        WindowBind = 6 => "IBV_WC_MW_BIND_ERR",
        BadResponse = 7 => "IBV_WC_BAD_RESP_ERR",
        LocalAccess = 8 => "IBV_WC_LOC_ACCESS_ERR",
        RemoteInvalidRequest = 9 => "IBV_WC_REM_INV_REQ_ERR",
        RemoteAccess = 10 => "IBV_WC_REM_ACCESS_ERR",
        RemoteOperation = 11 => "IBV_WC_REM_OP_ERR",
        RetryExceeded = 12 => "IBV_WC_RETRY_EXC_ERR",
        RnrRetryExceeded = 13 => "IBV_WC_RNR_RETRY_EXC_ERR",
        General = 21 => "IBV_WC_GENERAL_ERR",
    }
}

numbered! {
    /// The operation that completed, as in `enum ibv_wc_opcode`.
    #[derive(Default)]
    pub enum CompletionOpcode {
        #[default]
        Send = 0 => "send",
        Write = 1 => "RDMA write",
        Read = 2 => "RDMA read",
        CompareSwap = 3 => "compare-and-swap",
        FetchAdd = 4 => "fetch-and-add",
        Bind = 5 => "window bind",
        LocalInvalidate = 6 => "local invalidate",
        Flush = 8 => "flush",
        AtomicWrite = 9 => "atomic write",
        Receive = 128 => "receive",
        ReceiveWrite = 129 => "receive of an RDMA write",
    }
}

impl CompletionOpcode {
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveWrite)
    }
}

bitflags::bitflags! {
    /// Which optional parts a completion has, as in `enum ibv_wc_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u8 {
        const GRH = 1;
        const IMMEDIATE = 1 << 1;
        const INVALIDATED = 1 << 3;
    }
}

/// A CQE: the device's form of `struct ibv_wc`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub status: Status,
    pub opcode: CompletionOpcode,
    pub flags: CompletionFlags,
    pub service_level: u8,
    pub len: u32,
    /// The immediate data as the sender stored it, or the invalidated key.
    pub immediate: u32,
    pub qpn: Qpn,
    /// The QP that sent a datagram.
    pub source: Qpn,
    /// The device's clock in nanoseconds, if the CQ was created with timestamps.
    pub timestamp: u64,
}

impl Completion {
    /// Marks a receive that an injected fault has failed. It is stored in `immediate`, which is
    /// undefined in an error CQE.
    pub const INJECTED: u32 = u32::MAX;
}
