//! An open device, and the function tables that the inline functions of `verbs.h` call through.

use super::*;

c_types! {
    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t,
        abi_compat: *mut c_void,
    }

    struct ibv_context_ops {
        _compat_query_device: slot!(fn(
            context: *mut ibv_context, device_attr: *mut ibv_device_attr,
        ) -> c_int),
        _compat_query_port: slot!(fn(
            context: *mut ibv_context, port_num: u8, port_attr: *mut ibv_port_attr,
        ) -> c_int),
        _compat_alloc_pd: Absent,
        _compat_dealloc_pd: Absent,
        _compat_reg_mr: Absent,
        _compat_rereg_mr: Absent,
        _compat_dereg_mr: Absent,
        alloc_mw: slot!(fn(pd: *mut ibv_pd, type_: u32) -> *mut ibv_mw),
        bind_mw: slot!(fn(qp: *mut ibv_qp, mw: *mut ibv_mw, mw_bind: *mut ibv_mw_bind) -> c_int),
        dealloc_mw: slot!(fn(mw: *mut ibv_mw) -> c_int),
        _compat_create_cq: Absent,
        poll_cq: slot!(fn(cq: *mut ibv_cq, num_entries: c_int, wc: *mut ibv_wc) -> c_int),
        req_notify_cq: slot!(fn(cq: *mut ibv_cq, solicited_only: c_int) -> c_int),
        _compat_cq_event: Absent,
        _compat_resize_cq: Absent,
        _compat_destroy_cq: Absent,
        _compat_create_srq: Absent,
        _compat_modify_srq: Absent,
        _compat_query_srq: Absent,
        _compat_destroy_srq: Absent,
        post_srq_recv: slot!(fn(
            srq: *mut ibv_srq, recv_wr: *mut ibv_recv_wr, bad_recv_wr: *mut *mut ibv_recv_wr,
        ) -> c_int),
        _compat_create_qp: Absent,
        _compat_query_qp: Absent,
        _compat_modify_qp: Absent,
        _compat_destroy_qp: Absent,
        post_send: slot!(fn(
            qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad_wr: *mut *mut ibv_send_wr,
        ) -> c_int),
        post_recv: slot!(fn(
            qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr,
        ) -> c_int),
        _compat_create_ah: Absent,
        _compat_destroy_ah: Absent,
        _compat_attach_mcast: Absent,
        _compat_detach_mcast: Absent,
        _compat_async_event: Absent,
    }

    /// New members are added at the front, so that `context` stays last. `sz` is the size of this version.
    struct verbs_context {
        free_buf: Absent,
        alloc_buf: Absent,
        dm_export_dmabuf_fd: Absent,
        reg_mr_ex: Absent,
        dealloc_dmah: Absent,
        alloc_dmah: Absent,
        query_port: slot!(fn(
            context: *mut ibv_context,
            port_num: u8,
            port_attr: *mut ibv_port_attr,
            port_attr_len: usize,
        ) -> c_int),
        advise_mr: slot!(fn(
            pd: *mut ibv_pd, advice: u32, flags: u32, sg_list: *mut ibv_sge, num_sges: u32,
        ) -> c_int),
        alloc_null_mr: slot!(fn(pd: *mut ibv_pd) -> *mut ibv_mr),
        read_counters: Absent,
        attach_counters_point_flow: Absent,
        create_counters: Absent,
        destroy_counters: Absent,
        reg_dm_mr: slot!(fn(
            pd: *mut ibv_pd, dm: *mut ibv_dm, dm_offset: u64, length: usize, access: u32,
        ) -> *mut ibv_mr),
        alloc_dm: slot!(fn(context: *mut ibv_context, attr: *mut ibv_alloc_dm_attr) -> *mut ibv_dm),
        free_dm: slot!(fn(dm: *mut ibv_dm) -> c_int),
        modify_flow_action_esp: Absent,
        destroy_flow_action: Absent,
        create_flow_action_esp: Absent,
        modify_qp_rate_limit: slot!(fn(
            qp: *mut ibv_qp, attr: *mut ibv_qp_rate_limit_attr,
        ) -> c_int),
        alloc_parent_domain: slot!(fn(
            context: *mut ibv_context, attr: *mut ibv_parent_domain_init_attr,
        ) -> *mut ibv_pd),
        dealloc_td: slot!(fn(td: *mut ibv_td) -> c_int),
        alloc_td: slot!(fn(
            context: *mut ibv_context, init_attr: *mut ibv_td_init_attr,
        ) -> *mut ibv_td),
        modify_cq: slot!(fn(cq: *mut ibv_cq, attr: *mut ibv_modify_cq_attr) -> c_int),
        post_srq_ops: Absent,
        destroy_rwq_ind_table: Absent,
        create_rwq_ind_table: Absent,
        destroy_wq: Absent,
        modify_wq: Absent,
        create_wq: Absent,
        query_rt_values: slot!(fn(context: *mut ibv_context, values: *mut ibv_values_ex) -> c_int),
        create_cq_ex: slot!(fn(
            context: *mut ibv_context, init_attr: *mut ibv_cq_init_attr_ex,
        ) -> *mut ibv_cq_ex),
        priv_: *mut c_void,
        query_device_ex: slot!(fn(
            context: *mut ibv_context,
            input: *const ibv_query_device_ex_input,
            attr: *mut ibv_device_attr_ex,
            attr_size: usize,
        ) -> c_int),
        ibv_destroy_flow: Absent,
        ABI_placeholder2: Absent,
        ibv_create_flow: Absent,
        ABI_placeholder1: Absent,
        open_qp: slot!(fn(context: *mut ibv_context, attr: *mut ibv_qp_open_attr) -> *mut ibv_qp),
        create_qp_ex: slot!(fn(
            context: *mut ibv_context, qp_init_attr_ex: *mut ibv_qp_init_attr_ex,
        ) -> *mut ibv_qp),
        get_srq_num: slot!(fn(srq: *mut ibv_srq, srq_num: *mut u32) -> c_int),
        create_srq_ex: slot!(fn(
            context: *mut ibv_context, srq_init_attr_ex: *mut ibv_srq_init_attr_ex,
        ) -> *mut ibv_srq),
        open_xrcd: slot!(fn(
            context: *mut ibv_context, xrcd_init_attr: *mut ibv_xrcd_init_attr,
        ) -> *mut ibv_xrcd),
        close_xrcd: slot!(fn(xrcd: *mut ibv_xrcd) -> c_int),
        _ABI_placeholder3: u64,
        sz: usize,
        context: ibv_context,
    }
}

/// The value of [`ibv_context::abi_compat`] which says that the context is the tail of a [`verbs_context`].
pub const VERBS_ABI_IS_EXTENDED: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);
