/* A program with a mistake that no adapter reports, for `softverbs check` to find.
 *
 *     cc -g examples/stale.c -o stale -libverbs
 *     softverbs check -- ./stale
 */
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <sys/mman.h>

#define MUST(x) ((x) ? (void)0 : err(1, "%s", #x))
#define POOL 65536

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *pool_mr, *page_mr;
static char *pool, page[] = "remote text";

static void pool_grow(void)
{
	pool = mmap(pool, POOL, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(pool != MAP_FAILED);
}

static void pool_init(void)
{
	pool_grow();
	MUST(pool_mr = ibv_reg_mr(pd, pool, POOL, IBV_ACCESS_LOCAL_WRITE));
}

static void pool_shrink(void)
{
	MUST(!munmap(pool, POOL));
}

static void fetch_page(void)
{
	struct ibv_sge sge = { (uintptr_t)pool, sizeof page, pool_mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)page, page_mr->rkey },
	};
	struct ibv_wc wc;
	MUST(!ibv_post_send(qp, &wr, &bad));
	while (!ibv_poll_cq(cq, 1, &wc))
		;
	printf("the read gave %s, and the buffer holds \"%s\"\n", ibv_wc_status_str(wc.status), pool);
}

/* One QP, connected to itself. */
static void connect_to_self(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	MUST(devices && *devices && (context = ibv_open_device(*devices)));
	MUST((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 1, NULL, NULL, 0)));
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	MUST(qp = ibv_create_qp(pd, &init));
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_READ, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num,
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 14, .retry_cnt = 7,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 },
	};
	MUST(!ibv_query_gid(context, 1, 0, &attr.ah_attr.grh.dgid));
	int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
	MUST(page_mr = ibv_reg_mr(pd, page, sizeof page, IBV_ACCESS_REMOTE_READ));
}

int main(void)
{
	connect_to_self();
	pool_init();
	fetch_page();
	pool_shrink();
	pool_grow();
	fetch_page();
}
