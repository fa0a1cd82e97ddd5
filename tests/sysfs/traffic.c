/* Writes 16 KiB through a QP that is connected to itself, and then ends as argv[1] says. */
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static char memory[2][16384];

static unsigned long sent_packets(void)
{
	FILE *file = fopen("/sys/class/infiniband/softverbs0/ports/1/counters/port_xmit_packets", "r");
	unsigned long count;

	assert(file && fscanf(file, "%lu", &count) == 1 && !fclose(file));
	return count;
}

static void connect_to_itself(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.port_num = 1,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = 1, .hop_limit = 1 } },
	};

	assert(!ibv_query_gid(qp->context, 1, 1, &attr.ah_attr.grh.dgid));
	attr.qp_state = IBV_QPS_INIT;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
					 IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
					 IBV_QP_DEST_QPN | IBV_QP_RQ_PSN));
	attr.qp_state = IBV_QPS_RTS;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

int main(int argc, char **argv)
{
	const char *ending = argv[1];
	unsigned long before = strcmp(ending, "look") ? 0 : sent_packets();
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof(memory),
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_UC });
	struct ibv_send_wr *bad, write = {
		.sg_list = &(struct ibv_sge){ (uintptr_t)memory[0], sizeof(memory[0]), mr->lkey },
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)memory[1], mr->rkey },
	};
	struct ibv_wc completion;

	connect_to_itself(qp);
	assert(!ibv_post_send(qp, &write, &bad));
	while (!ibv_poll_cq(cq, 1, &completion))
		;
	assert(completion.status == IBV_WC_SUCCESS);

	if (!strcmp(ending, "close")) {
		assert(!ibv_close_device(context));
	} else if (!strcmp(ending, "fork")) {
		/* The child must not count its parent's traffic again. */
		if (fork())
			wait(NULL);
	} else if (!strcmp(ending, "look")) {
		while (sent_packets() != before + 16)
			;
	} else if (!strcmp(ending, "stay")) {
		puts("done");
		fflush(stdout);
		pause();
	}
	return 0;
}
