//! The table of verbs and CM calls that `--fault call=NAME` can make fail.

/// The call takes a QP.
const QP: u8 = 1;
/// The call is on the data path.
const DATA_PATH: u8 = 1 << 1;
/// The call still works after a fatal device error, because a program needs it to drain its queues.
const SURVIVES_FATAL: u8 = 1 << 2;
/// The call destroys or releases something. It also works after a fatal device error.
const DESTROYS: u8 = 1 << 3;

/// Functions that are variants of one verb share a row, and count as one call. For example,
/// `verbs.h` turns `ibv_reg_mr` into `ibv_reg_mr_iova2` if the access flags are not a constant.
#[rustfmt::skip]
const ROWS: &[(u8, &[&str])] = &[
    (QP | DATA_PATH | SURVIVES_FATAL, &["ibv_post_send"]),
    (QP | DATA_PATH | SURVIVES_FATAL, &["ibv_post_recv"]),
    (QP | DATA_PATH | SURVIVES_FATAL, &["ibv_wr_complete"]),
    (QP | SURVIVES_FATAL, &["ibv_bind_mw"]),
    (QP, &["ibv_modify_qp"]),
    (QP, &["ibv_query_qp"]),
    (QP | DESTROYS, &["ibv_destroy_qp"]),
    (QP, &["ibv_attach_mcast"]),
    (QP | DESTROYS, &["ibv_detach_mcast"]),
    (DATA_PATH | SURVIVES_FATAL, &["ibv_post_srq_recv"]),
    (DATA_PATH | SURVIVES_FATAL, &["ibv_poll_cq"]),
    (DATA_PATH | SURVIVES_FATAL, &["ibv_start_poll"]),
    (DATA_PATH | SURVIVES_FATAL, &["ibv_next_poll"]),
    (DATA_PATH | SURVIVES_FATAL, &["ibv_req_notify_cq"]),
    (SURVIVES_FATAL, &["ibv_get_cq_event"]),
    (SURVIVES_FATAL, &["ibv_get_async_event"]),
    (0, &["ibv_get_device_list"]),
    (0, &["ibv_fork_init"]),
    (0, &["ibv_open_device"]),
    (DESTROYS, &["ibv_close_device"]),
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
    (DESTROYS, &["ibv_dealloc_pd"]),
    (0, &["ibv_alloc_td"]),
    (DESTROYS, &["ibv_dealloc_td"]),
    (0, &["ibv_open_xrcd"]),
    (DESTROYS, &["ibv_close_xrcd"]),
    (0, &["ibv_reg_mr", "ibv_reg_mr_iova", "ibv_reg_mr_iova2", "ibv_reg_mr_ex"]),
    (0, &["ibv_rereg_mr"]),
    (DESTROYS, &["ibv_dereg_mr"]),
    (0, &["ibv_alloc_null_mr"]),
    (0, &["ibv_advise_mr"]),
    (0, &["ibv_alloc_buf"]),
    (0, &["ibv_reg_buf_mr"]),
    (0, &["ibv_alloc_mw"]),
    (DESTROYS, &["ibv_dealloc_mw"]),
    (0, &["ibv_alloc_dm"]),
    (0, &["ibv_reg_dm_mr"]),
    (0, &["ibv_memcpy_to_dm"]),
    (0, &["ibv_memcpy_from_dm"]),
    (DESTROYS, &["ibv_free_dm"]),
    (0, &["ibv_create_comp_channel"]),
    (DESTROYS, &["ibv_destroy_comp_channel"]),
    (0, &["ibv_create_cq", "ibv_create_cq_ex"]),
    (0, &["ibv_resize_cq"]),
    (DESTROYS, &["ibv_destroy_cq"]),
    (0, &["ibv_create_srq", "ibv_create_srq_ex"]),
    (0, &["ibv_modify_srq"]),
    (0, &["ibv_query_srq"]),
    (0, &["ibv_get_srq_num"]),
    (DESTROYS, &["ibv_destroy_srq"]),
    (0, &["ibv_create_qp", "ibv_create_qp_ex"]),
    (0, &["ibv_open_qp"]),
    (0, &["ibv_create_ah"]),
    (0, &["ibv_create_ah_from_wc"]),
    (0, &["ibv_init_ah_from_wc"]),
    (DESTROYS, &["ibv_destroy_ah"]),
    (0, &["rdma_get_devices"]),
    (0, &["rdma_getaddrinfo"]),
    (0, &["rdma_resolve_addrinfo"]),
    (0, &["rdma_query_addrinfo"]),
    (0, &["rdma_create_event_channel"]),
    (SURVIVES_FATAL, &["rdma_get_cm_event"]),
    (SURVIVES_FATAL, &["rdma_ack_cm_event"]),
    (0, &["rdma_write_cm_event"]),
    (0, &["rdma_create_id"]),
    (0, &["rdma_create_ep"]),
    (0, &["rdma_migrate_id"]),
    (DESTROYS, &["rdma_destroy_id"]),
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
    (SURVIVES_FATAL, &["rdma_reject", "rdma_reject_ece"]),
    (0, &["rdma_establish"]),
    (0, &["rdma_notify"]),
    (SURVIVES_FATAL, &["rdma_disconnect"]),
    (0, &["rdma_set_local_ece"]),
    (0, &["rdma_get_remote_ece"]),
    (0, &["rdma_join_multicast", "rdma_join_multicast_ex"]),
    (DESTROYS, &["rdma_leave_multicast"]),
];

/// A call that can be made to fail, by its row in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FaultableCall(u8);

impl FaultableCall {
    /// The row of any function that has one.
    pub const fn named(name: &str) -> Option<Self> {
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

    /// Looks up a function that must be in the table, and panics if it is not.
    pub const fn of(name: &str) -> Self {
        Self::named(name).expect("the function has a row")
    }

    /// Looks up a function, unless it is on the data path or not in the table.
    pub const fn outside_data_path(name: &str) -> Option<Self> {
        match Self::named(name) {
            Some(call) if !call.is(DATA_PATH) => Some(call),
            _ => None,
        }
    }

    /// The public names of the functions, which a fault spec may use.
    pub fn names() -> impl Iterator<Item = &'static str> {
        let names = ROWS.iter().flat_map(|(_, names)| names.iter().copied());
        names.filter(|name| name.starts_with("ibv_") || name.starts_with("rdma_"))
    }

    const fn is(self, flag: u8) -> bool {
        ROWS[self.0 as usize].0 & flag != 0
    }

    pub fn takes_qp(self) -> bool {
        self.is(QP)
    }

    pub fn works_after_fatal_error(self) -> bool {
        self.is(SURVIVES_FATAL | DESTROYS)
    }

    pub fn destroys(self) -> bool {
        self.is(DESTROYS)
    }
}
