/* Mistakes that fail only on some adapters, or that need two devices. */
#include "cases.h"

static void with_quirk(const char *quirk)
{
	FILE *file = fopen("quirk.toml", "w");
	MUST(file && fprintf(file, "version = 1\nquirks.%s = true\n", quirk) && !fclose(file));
	MUST(!setenv("SOFTVERBS_PROFILE", "quirk.toml", 1));
}

static void needs_fork_init(void)
{
	with_quirk("needs_fork_init");
	if (!wrong)
		MUST(!ibv_fork_init());
}

CHECK_CASE(inline_send_after_system, "error[fork-hazard]", "inline or not")
{
	needs_fork_init();
	looped(IBV_QPT_RC); // @created
	MUST(!post_recv(&other, part(other.mr, 0, 8)));
	MUST(!system("true")); // @forked
	MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED | IBV_SEND_INLINE)); // @posted
	ends_as("WR_FLUSH_ERR");
}

CHECK_CASE(batch_after_fork, "error[fork-hazard]", "call ibv_fork_init before")
{
	needs_fork_init();
	looped(IBV_QPT_RC);
	MUST(!post_recv(&other, part(other.mr, 0, 8)));
	if (!fork()) // @forked
		_exit(0);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e.qp);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qp);
	ibv_wr_set_sge(qp, e.mr->lkey, (uintptr_t)e.buf, 8);
	MUST(!ibv_wr_complete(qp)); // @posted
	ends_as("WR_FLUSH_ERR");
}

CHECK_CASE(srq_receive_after_fork, "error[fork-hazard]", "posted after a fork")
{
	needs_fork_init();
	open_device();
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1 } }); // @created
	struct ibv_recv_wr wr = { 0 }, *bad;
	MUST(!system("true")); // @forked
	MUST(!ibv_post_srq_recv(srq, &wr, &bad)); // @posted
}

CHECK_CASE(new_qp_sends_from_a_region_older_than_a_fork, "error[fork-hazard]", "carries their old bytes")
{
	needs_fork_init();
	open_device();
	struct ibv_mr *old = region(pages(NULL, 4096), 4096, ALL); // @registered
	MUST(!system("true")); // @forked
	e = end_new(IBV_QPT_RC), other = end_new(IBV_QPT_RC);
	join(&e, &other);
	MUST(!post_rdma(&e, IBV_WR_RDMA_WRITE, part(old, 0, 8), other.buf, other.mr->rkey)); // @posted
	COMPLETES();
}

CHECK_CASE(write_to_a_responder_that_forked, "error[fork-hazard]", "the responder forked after registering")
{
	needs_fork_init();
	connected(IBV_QPT_RC);
	if (!requester)
		MUST(!system("true"));
	meet();
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "SUCCESS"); // @posted
}

CHECK_CASE(srq_armed_on_firmware_without_the_event, "warning[srq-limit]", "never raises the limit event")
{
	MUST(!setenv("SOFTVERBS_PROFILE", wrong ? "mthca-memfull" : "mthca-memfull-late", 1));
	MUST((ctx = ibv_open_device(*ibv_get_device_list(NULL))) && (pd = ibv_alloc_pd(ctx)));
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1 } }); // @created
	struct ibv_recv_wr wr = { 0 }, *bad;
	MUST(!ibv_post_srq_recv(srq, &wr, &bad));
	MUST(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT)); // @armed
}

CHECK_CASE(lkey_of_another_device, "error[wrong-pd]", "once for each device")
{
	MUST(!setenv("SOFTVERBS_DEVICES", "2", 1));
	looped(IBV_QPT_RC);
	struct ibv_pd *second = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[1]));
	struct ibv_mr *mr = ibv_reg_mr(wrong ? second : pd, e.buf, 8, ALL); // @registered
	MUST(!post_rdma(&e, IBV_WR_RDMA_WRITE, part(mr, 0, 8), other.buf, other.mr->rkey)); // @posted
	ends_as("LOC_PROT_ERR");
}
