//! The calls that can be made to fail.

/// It takes a QP.
const QP: u8 = 1;
/// It is part of the data path.
const FAST: u8 = 1 << 1;
/// It still works after a fatal error, since a program needs it to drain its queues.
const LASTS: u8 = 1 << 2;
/// It is a step of a teardown, and so lasts too.
const ENDS: u8 = 1 << 3;

/// Functions that stand in for one another share a row, and count as one call. `verbs.h` turns
/// `ibv_reg_mr` into `ibv_reg_mr_iova2`, for one, if the compiler cannot see the access flags.
#[rustfmt::skip]
const ROWS: &[(u8, &[&str])] = &[
    (QP | FAST | LASTS, &["ibv_post_send"]),
    (QP | FAST | LASTS, &["ibv_post_recv"]),
    (QP | FAST | LASTS, &["ibv_wr_complete"]),
    (QP | LASTS, &["ibv_bind_mw"]),
    (QP, &["ibv_modify_qp"]),
    (QP, &["ibv_query_qp"]),
    (QP | ENDS, &["ibv_destroy_qp"]),
    (QP, &["ibv_attach_mcast"]),
    (QP | ENDS, &["ibv_detach_mcast"]),
    (FAST | LASTS, &["ibv_post_srq_recv"]),
    (FAST | LASTS, &["ibv_poll_cq"]),
    (FAST | LASTS, &["ibv_start_poll"]),
    (FAST | LASTS, &["ibv_next_poll"]),
    (FAST | LASTS, &["ibv_req_notify_cq"]),
    (LASTS, &["ibv_get_cq_event"]),
    (LASTS, &["ibv_get_async_event"]),
    (0, &["ibv_get_device_list"]),
    (0, &["ibv_fork_init"]),
    (0, &["ibv_open_device"]),
    (ENDS, &["ibv_close_device"]),
    (0, &["ibv_query_device", "ibv_query_device_ex"]),
    (0, &["ibv_query_port", "query_port"]),
    (0, &["ibv_query_port_speed"]),
    (0, &["ibv_query_gid"]),
    (0, &["ibv_query_gid_ex", "_ibv_query_gid_ex"]),
    (0, &["ibv_query_gid_table", "_ibv_query_gid_table"]),
    (0, &["ibv_query_gid_type"]),
    (0, &["ibv_query_pkey"]),
    (0, &["ibv_get_pkey_index"]),
    (0, &["ibv_query_rt_values_ex"]),
    (0, &["ibv_alloc_pd"]),
    (0, &["ibv_alloc_parent_domain"]),
    (ENDS, &["ibv_dealloc_pd"]),
    (0, &["ibv_alloc_td"]),
    (ENDS, &["ibv_dealloc_td"]),
    (0, &["ibv_open_xrcd"]),
    (ENDS, &["ibv_close_xrcd"]),
    (0, &["ibv_reg_mr", "ibv_reg_mr_iova", "ibv_reg_mr_iova2", "ibv_reg_mr_ex"]),
    (0, &["ibv_rereg_mr"]),
    (ENDS, &["ibv_dereg_mr"]),
    (0, &["ibv_alloc_null_mr"]),
    (0, &["ibv_advise_mr"]),
    (0, &["ibv_alloc_buf"]),
    (0, &["ibv_reg_buf_mr"]),
    (0, &["ibv_alloc_mw"]),
    (ENDS, &["ibv_dealloc_mw"]),
    (0, &["ibv_alloc_dm"]),
    (0, &["ibv_reg_dm_mr"]),
    (0, &["ibv_memcpy_to_dm"]),
    (0, &["ibv_memcpy_from_dm"]),
    (ENDS, &["ibv_free_dm"]),
    (0, &["ibv_create_comp_channel"]),
    (ENDS, &["ibv_destroy_comp_channel"]),
    (0, &["ibv_create_cq", "ibv_create_cq_ex"]),
    (0, &["ibv_resize_cq"]),
    (ENDS, &["ibv_destroy_cq"]),
    (0, &["ibv_create_srq", "ibv_create_srq_ex"]),
    (0, &["ibv_modify_srq"]),
    (0, &["ibv_query_srq"]),
    (0, &["ibv_get_srq_num"]),
    (ENDS, &["ibv_destroy_srq"]),
    (0, &["ibv_create_qp", "ibv_create_qp_ex"]),
    (0, &["ibv_open_qp"]),
    (0, &["ibv_create_ah"]),
    (0, &["ibv_create_ah_from_wc"]),
    (0, &["ibv_init_ah_from_wc"]),
    (ENDS, &["ibv_destroy_ah"]),
    (0, &["rdma_get_devices"]),
    (0, &["rdma_getaddrinfo"]),
    (0, &["rdma_resolve_addrinfo"]),
    (0, &["rdma_query_addrinfo"]),
    (0, &["rdma_create_event_channel"]),
    (LASTS, &["rdma_get_cm_event"]),
    (LASTS, &["rdma_ack_cm_event"]),
    (0, &["rdma_write_cm_event"]),
    (0, &["rdma_create_id"]),
    (0, &["rdma_create_ep"]),
    (0, &["rdma_migrate_id"]),
    (ENDS, &["rdma_destroy_id"]),
    (0, &["rdma_set_option"]),
    (0, &["rdma_bind_addr"]),
    (0, &["rdma_resolve_addr"]),
    (0, &["rdma_resolve_route"]),
    (0, &["rdma_listen"]),
    (0, &["rdma_get_request"]),
    (0, &["rdma_create_qp", "rdma_create_qp_ex"]),
    (0, &["rdma_create_srq", "rdma_create_srq_ex"]),
    (0, &["rdma_init_qp_attr"]),
    (0, &["rdma_connect"]),
    (0, &["rdma_accept"]),
    (LASTS, &["rdma_reject", "rdma_reject_ece"]),
    (0, &["rdma_establish"]),
    (0, &["rdma_notify"]),
    (LASTS, &["rdma_disconnect"]),
    (0, &["rdma_set_local_ece"]),
    (0, &["rdma_get_remote_ece"]),
    (0, &["rdma_join_multicast", "rdma_join_multicast_ex"]),
    (ENDS, &["rdma_leave_multicast"]),
];

/// A call that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FaultableCall(u8);

impl FaultableCall {
    const fn named(name: &str) -> Option<Self> {
        let mut row = 0;
        while row < ROWS.len() {
            let (names, mut at) = (ROWS[row].1, 0);
            while at < names.len() {
                if names[at].eq_ignore_ascii_case(name) {
                    return Some(Self(row as u8));
                }
                at += 1;
            }
            row += 1;
        }
        None
    }

    /// That of a function that is known to have one.
    pub const fn of(name: &str) -> Self {
        Self::named(name).expect("the function has a row")
    }

    /// That of any function, if it has one and is not part of the data path.
    pub const fn outside_data_path(name: &str) -> Option<Self> {
        match Self::named(name) {
            Some(call) if !call.is(FAST) => Some(call),
            _ => None,
        }
    }

    /// The names that programs know.
    pub fn names() -> impl Iterator<Item = &'static str> {
        let names = ROWS.iter().flat_map(|(_, names)| names.iter().copied());
        names.filter(|name| name.starts_with("ibv_") || name.starts_with("rdma_"))
    }

    const fn is(self, mark: u8) -> bool {
        ROWS[self.0 as usize].0 & mark != 0
    }

    pub fn takes_qp(self) -> bool {
        self.is(QP)
    }

    pub fn works_after_fatal_error(self) -> bool {
        self.is(LASTS | ENDS)
    }

    pub fn destroys(self) -> bool {
        self.is(ENDS)
    }
}
