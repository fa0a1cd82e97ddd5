CHECK_CASE(rkey_never_valid, "error[bad-key]", "no current or recent registration")
{
	connected(IBV_QPT_RC);
	peer.rkey ^= wrong << 12;
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "REM_ACCESS_ERR"); // @posted
}

CHECK_CASE(rkey_deregistered, "error[bad-key]", "rkey that was deregistered")
{
	two(IBV_QPT_RC);
	e.mr = region(e.buf, REGION, ALL); // @registered
	connect_ends();
	if (wrong && !requester)
		MUST(!ibv_dereg_mr(e.mr)); // @deregistered
	meet();
	transfer(IBV_WR_RDMA_READ, 8, 0, "REM_ACCESS_ERR"); // @posted
}

CHECK_CASE(lkey_as_rkey, "error[bad-key]", "lkey in place of its rkey")
{
	connected(IBV_QPT_RC); // @registered
	peer.rkey = wrong ? peer.lkey : peer.rkey;
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "REM_ACCESS_ERR"); // @posted
}

CHECK_CASE(rkey_in_another_domain, "error[wrong-pd]", "another protection domain")
{
	two(IBV_QPT_RC);
	if (wrong && !requester)
		MUST(pd = ibv_alloc_pd(ctx));
	e.mr = region(e.buf, REGION, ALL); // @registered
	connect_ends();
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "REM_ACCESS_ERR"); // @posted
}

CHECK_CASE(one_byte_too_far, "error[out-of-bounds]", "ends 1 byte past it")
{
	connected(IBV_QPT_RC); // @registered
	transfer(IBV_WR_RDMA_READ, 16, REGION - 16 + wrong, "REM_ACCESS_ERR"); // @posted
}

CHECK_CASE(qp_lacks_remote_read, "error[missing-access]", "QP that lacks IBV_ACCESS_REMOTE_READ")
{
	two(IBV_QPT_RC);
	e.access = wrong ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
	connect_ends(); // @peer's qp_access_flags set
	transfer(IBV_WR_RDMA_READ, 8, 0, "REM_INV_REQ_ERR"); // @posted
}

CHECK_CASE(receive_lacks_local_write, "error[missing-access]", "receive needs IBV_ACCESS_LOCAL_WRITE")
{
	connected(IBV_QPT_RC);
	struct ibv_mr *mr = region(e.buf, REGION, wrong ? 0 : IBV_ACCESS_LOCAL_WRITE); // @registered
	MUST(!post_recv(&e, part(mr, 100, 8))); // @receive posted
	meet();
	if (requester)
		MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED)); // @posted
	ends_as(requester ? "REM_OP_ERR" : "LOC_PROT_ERR");
}

CHECK_CASE(region_past_its_mapping, "error[bad-memory]", "is not mapped")
{
	open_device();
	char *buf = pages(NULL, 2 * REGION);
	MUST(!munmap(buf + REGION, REGION));
	MUST((!ibv_reg_mr(pd, buf, REGION + wrong, ALL)) == wrong); // @called
}

CHECK_CASE(atomic_on_an_odd_address, "error[unaligned-atomic]", "is 4 bytes past one")
{
	connected(IBV_QPT_RC);
	transfer(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, wrong ? 12 : 16, "REM_INV_REQ_ERR"); // @posted
}
