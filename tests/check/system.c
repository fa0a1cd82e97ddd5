/* Programs for `--system`. The argument chooses one, and each prints what it saw. */
#include "../conformance/samples/rig.h"
#include <dlfcn.h>

/* Three sends in one list. */
static void list(void)
{
	struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);
	struct ibv_sge sge = part(a.mr, 0, 8);
	struct ibv_send_wr wr[3], *bad;

	join(&a, &b);
	for (int i = 0; i < 3; i++) {
		MUST(!post_recv(&b, part(b.mr, 8 * i, 8)));
		wr[i] = (struct ibv_send_wr){ .wr_id = i, .next = i < 2 ? &wr[i + 1] : NULL, .sg_list = &sge, .num_sge = 1,
					      .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED };
	}
	MUST(!ibv_post_send(a.qp, wr, &bad));
	for (int i = 0; i < 3; i++) {
		MUST(wr[i].sg_list == &sge && wr[i].send_flags == IBV_SEND_SIGNALED);
		next(a.cq);
		printf("%d:%d ", (int)wc.wr_id, wc.status);
	}
}

/* The same through ibv_wr_* and extended polling. */
static void batch(void)
{
	struct ibv_cq_ex *cq = ibv_create_cq_ex(ctx, &(struct ibv_cq_init_attr_ex){ .cqe = 16 });
	MUST(cq);
	struct end a = end_on(IBV_QPT_RC, ibv_cq_ex_to_cq(cq), NULL), b = end_new(IBV_QPT_RC);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	join(&a, &b);
	for (int i = 0; i < 3; i++)
		MUST(!post_recv(&b, part(b.mr, 8 * i, 8)));
	ibv_wr_start(qp);
	for (int i = 0; i < 3; i++) {
		qp->wr_id = i, qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_send(qp);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buf, 8);
	}
	MUST(!ibv_wr_complete(qp));
	for (int i = 0; i < 3; i++) {
		while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }))
			usleep(100);
		printf("%d:%d ", (int)cq->wr_id, cq->status);
		ibv_end_poll(cq);
	}
}

/* Registers three regions. */
static void regions(void)
{
	for (int i = 0; i < 3; i++)
		printf("%s ", err(ibv_reg_mr(pd, pages(NULL, REGION), REGION, ALL) ? 0 : errno));
}

/* Sends to a peer that has no receive, and waits for a signal. */
static void stuck(void)
{
	struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);

	join(&a, &b);
	MUST(!post_send(&a, part(a.mr, 0, 8), IBV_SEND_SIGNALED));
	puts("posted"), fflush(stdout);
	pause();
}

/* Uses a region that was made inside the system's library, as a vendor's own call makes one. */
static void vendor(void)
{
	struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);
	void *library = dlmopen(LM_ID_BASE, "libibverbs.so.1", RTLD_NOW);
	struct ibv_mr *(*reg_mr)(struct ibv_pd *, void *, size_t, int) = dlvsym(library, "ibv_reg_mr", "IBVERBS_1.1");
	struct ibv_mr *mr = reg_mr(pd, pages(NULL, REGION), REGION, ALL);

	join(&a, &b);
	MUST(mr && !post_rdma(&a, IBV_WR_RDMA_WRITE, part(mr, 0, 8), (char *)mr->addr + 8, mr->rkey));
	printf("%s ", next(a.cq));
	printf("%s ", err(ibv_dereg_mr(mr)));
}

int main(int argc, char **argv)
{
	static const struct { const char *name; void (*run)(void); } all[] = {
		{ "list", list }, { "batch", batch }, { "regions", regions }, { "stuck", stuck }, { "vendor", vendor },
	};

	alarm(3 * PATIENCE);
	open_device();
	for (size_t i = 0; i < sizeof all / sizeof *all; i++)
		if (argc > 1 && !strcmp(argv[1], all[i].name))
			return all[i].run(), 0;
	return 2;
}
