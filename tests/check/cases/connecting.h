CHECK_CASE(surplus_attribute, "error[bad-transition]", "not allowed: IBV_QP_QKEY")
{
	open_device();
	e = end_new(IBV_QPT_RC); // @created
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	int mask = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS;
	MUST(ibv_modify_qp(e.qp, &attr, mask | (wrong ? IBV_QP_QKEY : 0)) == (wrong ? EINVAL : 0)); // @called
}

CHECK_CASE(address_handle_without_grh, "error[bad-address]", "needs a GRH")
{
	open_device();
	struct ibv_ah_attr to = here(!wrong);
	MUST((!ibv_create_ah(pd, &to)) == wrong); // @called
}

CHECK_CASE(send_in_init, "error[wrong-state]", "QP in INIT")
{
	open_device();
	e = end_new(IBV_QPT_UD);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	MUST(!ibv_modify_qp(e.qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY)); // @moved to INIT
	MUST(!post_recv(&e, part(e.mr, 100, 100)));
	if (!wrong)
		MUST(!bring_up(&e, 0));
	MUST(post_datagram(&e, part(e.mr, 0, 8), e.qp->qp_num, QKEY) == (wrong ? EINVAL : 0)); // @posted
}

CHECK_CASE(peer_still_in_reset, "error[peer-not-ready]", "is not in RTR")
{
	two(IBV_QPT_RC); // @peer created
	hurry(), introduce();
	if (requester || !wrong)
		MUST(!bring_up(&e, peer.qpn));
	meet();
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "RETRY_EXC_ERR"); // @posted
}

CHECK_CASE(peer_joined_to_another, "error[peer-not-ready]", "is connected to another")
{
	two(IBV_QPT_RC);
	hurry(), introduce();
	MUST(!bring_up(&e, peer.qpn + (wrong && !requester))); // @peer's dest_qp_num set
	meet();
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "RETRY_EXC_ERR"); // @posted
}

CHECK_CASE(peer_has_shut_down, "warning[peer-not-ready]", "does not exist")
{
	two(IBV_QPT_RC), hurry(), connect_ends();
	if (wrong && !requester)
		MUST(!ibv_destroy_qp(e.qp)); // @peer destroyed
	meet();
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "RETRY_EXC_ERR"); // @posted
}

CHECK_CASE(peer_process_is_gone, "warning[peer-not-ready]", "RDMA write to a QP that")
{
	two(IBV_QPT_RC), hurry(), connect_ends();
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "SUCCESS");
	meet();
	if (wrong && !requester)
		_exit(0);
	if (wrong)
		MUST(wait(NULL) > 0);
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "RETRY_EXC_ERR"); // @posted
	if (wrong)
		line = -1, responder_pid = 0;
}

CHECK_CASE(psns_differ, "error[psn-mismatch]", "PSN 0x000007, and the responder expects 0x000008")
{
	two(IBV_QPT_RC), hurry();
	e.sq_psn = 7, e.rq_psn = 7 + wrong;
	connect_ends(); // @peer's rq_psn set
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "RETRY_EXC_ERR"); // @posted
}

CHECK_CASE(mtus_differ, "error[mtu-mismatch]", "1024 at the requester and 512")
{
	two(IBV_QPT_RC);
	e.mtu = wrong && requester ? IBV_MTU_1024 : IBV_MTU_512;
	connect_ends(); // @peer's path_mtu set
	transfer(IBV_WR_RDMA_WRITE, 4096, 0, "REM_INV_REQ_ERR"); // @posted
}

/* A first datagram may go by way of the peer's own thread, which does not say why it drops one. */
static void warm_up_datagrams(void)
{
	MUST(!post_recv(&e, part(e.mr, 1000, 100)));
	meet();
	MUST(!post_datagram(&e, part(e.mr, 0, 8), peer.qpn, QKEY));
	COMPLETES(), COMPLETES();
	meet();
}

CHECK_CASE(qkeys_differ, "error[qkey-mismatch]", "Q_Key 0x11111112")
{
	connected(IBV_QPT_UD);
	warm_up_datagrams();
	MUST(!post_recv(&e, part(e.mr, 100, 100)));
	meet();
	if (requester) {
		MUST(!post_datagram(&e, part(e.mr, 0, 8), peer.qpn, QKEY + wrong));
		COMPLETES();
	}
}

CHECK_CASE(no_initiator_depth, "error[read-depth]", "max_rd_atomic is 0")
{
	two(IBV_QPT_RC);
	e.rd_atomic = !(wrong && requester);
	connect_ends(); // @max_rd_atomic set
	transfer(IBV_WR_RDMA_READ, 8, 0, "LOC_QP_OP_ERR"); // @posted
}

CHECK_CASE(no_responder_resources, "error[read-depth]", "max_dest_rd_atomic is 0")
{
	two(IBV_QPT_RC);
	e.rd_atomic = !(wrong && !requester);
	connect_ends(); // @peer's max_dest_rd_atomic set
	transfer(IBV_WR_RDMA_READ, 8, 0, "REM_INV_REQ_ERR"); // @posted
}
