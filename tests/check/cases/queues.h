CHECK_CASE(receives_run_out, "error[no-receive]", "rnr_retry is 0")
{
	two(IBV_QPT_RC);
	e.rnr_retry = 0;
	connect_ends();
	for (int i = 0; i < 2 - wrong; i++)
		MUST(!post_recv(&e, part(e.mr, 100 + 8 * i, 8))); // @last receive posted
	meet();
	for (int i = 0; i < 2 && requester; i++) {
		MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED)); // @posted
		ends_as(i ? "RNR_RETRY_EXC_ERR" : "SUCCESS");
	}
}

CHECK_CASE(endless_wait_for_a_receive, "warning[no-receive]", "no receive has ever been posted", .hangs = 1)
{
	connected(IBV_QPT_RC);
	if (requester)
		MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED)); // @posted
	meet();
	if (!requester && !wrong)
		MUST(!post_recv(&e, part(e.mr, 0, 8)));
	COMPLETES();
}

CHECK_CASE(receive_one_byte_short, "error[receive-too-small]", "has 16 bytes, and the receive has room for 15")
{
	connected(IBV_QPT_RC);
	MUST(!post_recv(&e, part(e.mr, 100, 16 - wrong))); // @receive posted
	meet();
	if (requester)
		MUST(!post_send(&e, part(e.mr, 0, 16), IBV_SEND_SIGNALED)); // @posted
	ends_as(requester ? "REM_INV_REQ_ERR" : "LOC_LEN_ERR");
}

CHECK_CASE(no_room_for_the_grh, "error[receive-too-small]", "40 bytes of GRH")
{
	looped(IBV_QPT_UD);
	MUST(!post_recv(&e, part(e.mr, 0, 104 - wrong))); // @receive posted
	MUST(!post_datagram(&other, part(other.mr, 0, 64), e.qp->qp_num, QKEY)); // @posted
	ends_as("LOC_LEN_ERR");
}

static int post_write(int flags, size_t offset)
{
	struct ibv_sge sge = part(e.mr, offset, 8);
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = flags,
				  .wr.rdma = { (uintptr_t)other.buf, other.mr->rkey } }, *bad;
	return ibv_post_send(e.qp, &wr, &bad);
}

CHECK_CASE(nothing_is_signaled, "error[queue-full]", "none of its requests is signaled")
{
	looped(IBV_QPT_RC); // @created
	for (int i = 1; i <= 320; i++) {
		int flags = !wrong && i % 32 == 0 ? IBV_SEND_SIGNALED : 0;
		MUST(post_write(flags, 0) == (wrong && i > 32 ? ENOMEM : 0)); // @posted
		if (flags)
			COMPLETES();
	}
}

CHECK_CASE(posting_until_it_refuses, "warning[queue-full]", "the send queue is full")
{
	looped(IBV_QPT_RC);
	for (int i = 0; i < 32 + wrong; i++)
		MUST(post_write(IBV_SEND_SIGNALED, 0) == (i < 32 ? 0 : ENOMEM)); // @posted
}

CHECK_CASE(inline_too_long, "error[bad-request]", "inline data is 65, and must be from 0 to 64")
{
	looped(IBV_QPT_RC); // @created
	MUST(!post_recv(&other, part(other.mr, 0, 100)));
	MUST(post_send(&e, part(e.mr, 0, 64 + wrong), IBV_SEND_INLINE) == (wrong ? EINVAL : 0)); // @posted
}

CHECK_CASE(list_too_long, "error[bad-request]", "num_sge is 5")
{
	looped(IBV_QPT_RC);
	struct ibv_sge list[5];
	for (int i = 0; i < 5; i++)
		list[i] = part(e.mr, 8 * i, 8);
	struct ibv_recv_wr wr = { .sg_list = list, .num_sge = 4 + wrong }, *bad;
	MUST(ibv_post_recv(e.qp, &wr, &bad) == (wrong ? EINVAL : 0)); // @posted
}

CHECK_CASE(read_on_uc, "error[bad-request]", "a UC QP cannot")
{
	looped(IBV_QPT_UC);
	int opcode = wrong ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
	MUST(post_rdma(&e, opcode, part(e.mr, 0, 8), other.buf, other.mr->rkey) == (wrong ? EINVAL : 0)); // @posted
}

CHECK_CASE(peer_overruns_the_cq, "error[cq-overrun]", "room for 4")
{
	two(IBV_QPT_RC);
	if (!requester)
		e = end_on(IBV_QPT_RC, ibv_create_cq(ctx, wrong ? 4 : 5, NULL, NULL, 0), NULL); // @CQ created
	connect_ends();
	for (int i = 0; i < 5; i++)
		MUST(!post_recv(&e, part(e.mr, 100 + 8 * i, 8))); // @last posted
	meet();
	for (int i = 0; i < 5 && requester; i++) {
		MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED));
		outcome(e.cq);
	}
	if (wrong && !requester)
		MUST(readable(ctx->async_fd, -1));
}

static struct ibv_srq *filled_srq(int count)
{
	open_device();
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 16, 1, 0 } });
	e = end_new(IBV_QPT_RC), other = end_on(IBV_QPT_RC, ibv_create_cq(ctx, 64, NULL, NULL, 0), srq);
	join(&e, &other);
	while (count--) {
		struct ibv_sge sge = part(other.mr, 8 * count, 8);
		struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
		MUST(!ibv_post_srq_recv(srq, &wr, &bad));
	}
	return srq;
}

static void arm(struct ibv_srq *srq, uint32_t limit) { MUST(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = limit }, IBV_SRQ_LIMIT)); }

CHECK_CASE(srq_armed_too_high, "warning[srq-limit]", "srq_limit is 9, with 8 receives posted")
{
	arm(filled_srq(8), 8 + wrong); // @armed
}

CHECK_CASE(srq_never_armed_again, "warning[srq-limit]", "was not armed again", .hangs = 1)
{
	struct ibv_srq *srq = filled_srq(2);
	arm(srq, 2); // @armed
	for (int i = 0; i < 2; i++) {
		MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED));
		COMPLETES(), outcome(other.cq);
	}
	MUST(readable(ctx->async_fd, -1) && next_event()); // @event taken
	if (wrong)
		pause();
	struct ibv_sge sge = part(other.mr, 0, 8);
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	MUST(!ibv_post_srq_recv(srq, &wr, &bad));
	arm(srq, 1);
	dawdle();
}

static sem_t turns[2];

static void *take_turns(void *which)
{
	struct end *mine = which && !wrong ? &other : &e, *theirs = mine == &e ? &other : &e;
	for (int i = 0; i < 200; i++) {
		sem_wait(&turns[!!which]);
		MUST(!post_rdma(mine, IBV_WR_RDMA_WRITE, part(mine->mr, 0, 8), theirs->buf + 8, theirs->mr->rkey));
		outcome(mine->cq);
		sem_post(&turns[!which]);
	}
	return NULL;
}

CHECK_CASE(threads_share_a_qp, "note[contended-queue]", "take_turns")
{
	pthread_t thread;
	looped(IBV_QPT_RC);
	sem_init(&turns[0], 0, 1), sem_init(&turns[1], 0, 0);
	MUST(!pthread_create(&thread, NULL, take_turns, turns));
	take_turns(NULL);
	MUST(!pthread_join(thread, NULL));
}
