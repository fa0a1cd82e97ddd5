//! Work requests, for `ibv_post_send` and for `ibv_wr_*`.

use super::*;

pub use softverbs_model::Sge as ibv_sge;

c_types! {
    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }

    /// Older programs pass a shorter structure, so read `qp_type` and `bind_mw` only where they apply.
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: be32,
        wr: ibv_send_wr_wr,
        qp_type: ibv_send_wr_qp_type,
        bind_mw: ibv_send_wr_bind_mw,
    }

    union ibv_send_wr_wr in "ibv_send_wr.wr" {
        rdma: ibv_send_wr_rdma,
        atomic: ibv_send_wr_atomic,
        ud: ibv_send_wr_ud,
    }

    struct ibv_send_wr_rdma in "ibv_send_wr.wr.rdma" {
        remote_addr: u64,
        rkey: u32,
    }

    struct ibv_send_wr_atomic in "ibv_send_wr.wr.atomic" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    struct ibv_send_wr_ud in "ibv_send_wr.wr.ud" {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    struct ibv_send_wr_qp_type in "ibv_send_wr.qp_type" {
        xrc: ibv_send_wr_xrc,
    }

    struct ibv_send_wr_xrc in "ibv_send_wr.qp_type.xrc" {
        remote_srqn: u32,
    }

    struct ibv_send_wr_bind_mw in "ibv_send_wr.bind_mw" {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: slot!(fn(
            qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, compare: u64, swap: u64,
        )),
        wr_atomic_fetch_add: slot!(fn(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, add: u64)),
        wr_bind_mw: slot!(fn(
            qp: *mut ibv_qp_ex, mw: *mut ibv_mw, rkey: u32, bind_info: *const ibv_mw_bind_info,
        )),
        wr_local_inv: slot!(fn(qp: *mut ibv_qp_ex, invalidate_rkey: u32)),
        wr_rdma_read: slot!(fn(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64)),
        wr_rdma_write: slot!(fn(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64)),
        wr_rdma_write_imm: slot!(fn(
            qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, imm_data: be32,
        )),
        wr_send: slot!(fn(qp: *mut ibv_qp_ex)),
        wr_send_imm: slot!(fn(qp: *mut ibv_qp_ex, imm_data: be32)),
        wr_send_inv: slot!(fn(qp: *mut ibv_qp_ex, invalidate_rkey: u32)),
        wr_send_tso: slot!(fn(qp: *mut ibv_qp_ex, hdr: *mut c_void, hdr_sz: u16, mss: u16)),
        wr_set_ud_addr: slot!(fn(
            qp: *mut ibv_qp_ex, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32,
        )),
        wr_set_xrc_srqn: slot!(fn(qp: *mut ibv_qp_ex, remote_srqn: u32)),
        wr_set_inline_data: slot!(fn(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize)),
        wr_set_inline_data_list: slot!(fn(
            qp: *mut ibv_qp_ex, num_buf: usize, buf_list: *const ibv_data_buf,
        )),
        wr_set_sge: slot!(fn(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32)),
        wr_set_sge_list: slot!(fn(qp: *mut ibv_qp_ex, num_sge: usize, sg_list: *const ibv_sge)),
        wr_start: slot!(fn(qp: *mut ibv_qp_ex)),
        wr_complete: slot!(fn(qp: *mut ibv_qp_ex) -> c_int),
        wr_abort: slot!(fn(qp: *mut ibv_qp_ex)),
        wr_atomic_write: slot!(fn(
            qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, atomic_wr: *const c_void,
        )),
        wr_flush: slot!(fn(
            qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, len: usize, type_: u8, level: u8,
        )),
    }
}

c_constants! {
    u32 {
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM = 1,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
        IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_WR_TSO = 10,
        IBV_WR_FLUSH = 14,
        IBV_WR_ATOMIC_WRITE = 15,
    }
    u32 {
        IBV_SEND_INLINE = 1 << 3,
    }
    u8 {
        IBV_FLUSH_GLOBAL = 1 << 0,
        IBV_FLUSH_PERSISTENT = 1 << 1,
    }
    u8 {
        IBV_FLUSH_RANGE = 0,
        IBV_FLUSH_MR = 1,
    }
}
