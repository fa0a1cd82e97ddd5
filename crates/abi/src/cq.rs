//! Completion queues, their channels and their entries.

use super::*;

c_types! {
    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }

    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    /// Begins with the members of [`ibv_cq`]: programs cast one to the other.
    struct ibv_cq_ex {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: slot!(fn(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int),
        next_poll: slot!(fn(cq: *mut ibv_cq_ex) -> c_int),
        end_poll: slot!(fn(cq: *mut ibv_cq_ex)),
        read_opcode: slot!(fn(cq: *mut ibv_cq_ex) -> u32),
        read_vendor_err: slot!(fn(cq: *mut ibv_cq_ex) -> u32),
        read_byte_len: slot!(fn(cq: *mut ibv_cq_ex) -> u32),
        read_imm_data: slot!(fn(cq: *mut ibv_cq_ex) -> be32),
        read_qp_num: slot!(fn(cq: *mut ibv_cq_ex) -> u32),
        read_src_qp: slot!(fn(cq: *mut ibv_cq_ex) -> u32),
        read_wc_flags: slot!(fn(cq: *mut ibv_cq_ex) -> u32),
        read_slid: slot!(fn(cq: *mut ibv_cq_ex) -> u32),
        read_sl: slot!(fn(cq: *mut ibv_cq_ex) -> u8),
        read_dlid_path_bits: slot!(fn(cq: *mut ibv_cq_ex) -> u8),
        read_completion_ts: slot!(fn(cq: *mut ibv_cq_ex) -> u64),
        read_cvlan: slot!(fn(cq: *mut ibv_cq_ex) -> u16),
        read_flow_tag: slot!(fn(cq: *mut ibv_cq_ex) -> u32),
        read_tm_info: slot!(fn(cq: *mut ibv_cq_ex, tm_info: *mut ibv_wc_tm_info)),
        read_completion_wallclock_ns: slot!(fn(cq: *mut ibv_cq_ex) -> u64),
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }

    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }

    struct ibv_modify_cq_attr {
        attr_mask: u32,
        moderate: ibv_moderate_cq,
    }

    struct ibv_moderate_cq {
        cq_count: u16,
        cq_period: u16,
    }

    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: be32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    struct ibv_wc_tm_info {
        tag: u64,
        priv_: u32,
    }
}

c_constants! {
    u32 {
        IBV_CQ_INIT_ATTR_MASK_FLAGS = 1 << 0,
        IBV_CQ_INIT_ATTR_MASK_PD = 1 << 1,
    }
    u32 {
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1 << 0,
        IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN = 1 << 1,
    }
    u32 {
        IBV_CQ_ATTR_MODERATE = 1 << 0,
    }
    u64 {
        IBV_WC_EX_WITH_BYTE_LEN = 1 << 0,
        IBV_WC_EX_WITH_IMM = 1 << 1,
        IBV_WC_EX_WITH_QP_NUM = 1 << 2,
        IBV_WC_EX_WITH_SRC_QP = 1 << 3,
        IBV_WC_EX_WITH_SLID = 1 << 4,
        IBV_WC_EX_WITH_SL = 1 << 5,
        IBV_WC_EX_WITH_DLID_PATH_BITS = 1 << 6,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7,
        IBV_WC_EX_WITH_CVLAN = 1 << 8,
        IBV_WC_EX_WITH_FLOW_TAG = 1 << 9,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK = 1 << 11,
        IBV_WC_STANDARD_FLAGS = 0x7f,
    }
    u32 {
        IBV_WC_SEND = 0,
        IBV_WC_RDMA_WRITE = 1,
        IBV_WC_RDMA_READ = 2,
        IBV_WC_COMP_SWAP = 3,
        IBV_WC_FETCH_ADD = 4,
        IBV_WC_BIND_MW = 5,
        IBV_WC_LOCAL_INV = 6,
        IBV_WC_TSO = 7,
        IBV_WC_FLUSH = 8,
        IBV_WC_ATOMIC_WRITE = 9,
        IBV_WC_RECV = 1 << 7,
        IBV_WC_RECV_RDMA_WITH_IMM = 129,
    }
    u32 {
        IBV_WC_GRH = 1 << 0,
        IBV_WC_WITH_IMM = 1 << 1,
        IBV_WC_IP_CSUM_OK = 1 << 2,
        IBV_WC_WITH_INV = 1 << 3,
    }
}
