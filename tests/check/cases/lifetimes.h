static struct ibv_comp_channel *channel;

static void wait_for_event(void)
{
	struct ibv_cq *cq;
	void *context;
	MUST(!ibv_get_cq_event(channel, &cq, &context));
}

/* The responder's CQ has a channel, and two receives. */
static void connected_with_channel(void)
{
	two(IBV_QPT_RC);
	MUST(channel = ibv_create_comp_channel(ctx));
	e = end_on(IBV_QPT_RC, ibv_create_cq(ctx, 16, NULL, channel, 0), NULL);
	connect_ends();
	MUST(!post_recv(&e, part(e.mr, 100, 8)) && !post_recv(&e, part(e.mr, 200, 8)));
}

static void requester_sends(void)
{
	meet();
	if (requester) {
		MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED));
		COMPLETES();
	}
	meet();
}

static void send_after_a_while(void)
{
	if (wrong)
		pause();
	dawdle();
	MUST(!post_send(&e, part(e.mr, 0, 8), 0));
}

CHECK_CASE(asleep_and_not_armed, "error[lost-wakeup]", "is not armed", .hangs = 1)
{
	connected_with_channel(); // @CQ created
	if (!wrong)
		MUST(!ibv_req_notify_cq(e.cq, 0));
	meet();
	requester ? send_after_a_while() : wait_for_event(); // @asleep
}

CHECK_CASE(asleep_with_a_receive_unpolled, "error[lost-wakeup]", "holds 1 completion", .hangs = 1)
{
	connected_with_channel();
	requester_sends();
	MUST(!ibv_req_notify_cq(e.cq, 0));
	if (!wrong && !requester)
		COMPLETES();
	meet();
	requester ? send_after_a_while() : wait_for_event(); // @asleep
}

static void responder_takes_an_event(void)
{
	connected_with_channel();
	MUST(!ibv_req_notify_cq(e.cq, 0));
	requester_sends();
	if (!requester)
		wait_for_event();
}

CHECK_CASE(too_many_acknowledgements, "error[event-acks]", "2 events acknowledged on CQ, with 1 outstanding")
{
	responder_takes_an_event(); // @last event taken
	if (!requester)
		ibv_ack_cq_events(e.cq, 1 + wrong); // @acknowledged
}

CHECK_CASE(too_few_acknowledgements, "error[event-acks]", "destroying a CQ hangs", .hangs = 1)
{
	responder_takes_an_event(); // @last event taken
	if (!requester && !wrong)
		ibv_ack_cq_events(e.cq, 1);
	MUST(!ibv_destroy_qp(e.qp) && !ibv_destroy_cq(e.cq)); // @destroyed
}

CHECK_CASE(domain_freed_before_its_region, "error[still-in-use]", "used by 1 region")
{
	open_device();
	struct ibv_mr *mr = region(pages(NULL, REGION), REGION, ALL); // @region registered
	if (!wrong)
		MUST(!ibv_dereg_mr(mr));
	MUST(ibv_dealloc_pd(pd) == (wrong ? EBUSY : 0)); // @called
}

CHECK_CASE(post_to_a_destroyed_qp, "error[use-after-destroy]", "a QP is used after it was destroyed")
{
	looped(IBV_QPT_RC); // @created
	MUST(!ibv_destroy_qp(wrong ? e.qp : other.qp)); // @destroyed
	end_new(IBV_QPT_RC);
	MUST(!post_recv(&e, part(e.mr, 0, 8)) == !wrong); // @posted
}

CHECK_CASE(region_deregistered_twice, "error[use-after-destroy]", "after it was deregistered")
{
	looped(IBV_QPT_RC);
	MUST(!ibv_dereg_mr(e.mr)); // @deregistered
	MUST(!ibv_dereg_mr(wrong ? e.mr : other.mr) == !wrong); // @called
}

static void tidy_up(void) { MUST(!ibv_destroy_cq(e.cq)); }

CHECK_CASE(leak_at_exit, "note[leak]", "1 CQ")
{
	if (!wrong)
		atexit(tidy_up);
	open_device();
	MUST(e.cq = ibv_create_cq(ctx, 1, NULL, NULL, 0)); // @CQ created
}

CHECK_CASE(leak_at_close, "note[leak]", "closed with objects left")
{
	open_device(); // @PD created
	if (!wrong)
		MUST(!ibv_dealloc_pd(pd));
	MUST(!ibv_close_device(ctx)); // @closed
}

CHECK_CASE(child_posts_to_its_parents_qp, "error[fork-hazard]", "uses an object of its parent")
{
	looped(IBV_QPT_RC); // @created by the parent
	int status;
	if (!fork()) {
		if (!wrong)
			looped(IBV_QPT_RC);
		_exit((!post_recv(&e, part(e.mr, 0, 8))) == wrong); // @posted
	}
	MUST(wait(&status) > 0 && status == 0);
}
