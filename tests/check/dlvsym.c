/* Loads libibverbs as NCCL does, and makes one mistake in an exported call and one in an inline call. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define VERB(name) ((typeof(&(name)))dlvsym(library, #name, "IBVERBS_1.1"))

int main(int argc, char **argv)
{
	static char buffer[64];
	void *library = dlopen("libibverbs.so.1", RTLD_NOW);

	/* The argument is a library that only this program's RUNPATH leads to. */
	if (!library || (argc > 1 && !dlopen(argv[1], RTLD_NOW)))
		return puts(dlerror()), 1;
	struct ibv_context *context = VERB(ibv_open_device)(VERB(ibv_get_device_list)(NULL)[0]);
	struct ibv_pd *pd = VERB(ibv_alloc_pd)(context);
	struct ibv_cq *cq = VERB(ibv_create_cq)(context, 4, NULL, NULL, 0);
	struct ibv_qp_init_attr attr = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	struct ibv_qp *qp = VERB(ibv_create_qp)(pd, &attr);
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND }, *bad;

	VERB(ibv_reg_mr)(pd, buffer, sizeof buffer, IBV_ACCESS_REMOTE_WRITE);
	ibv_post_send(qp, &wr, &bad);
	/* A function that is not observed is the real library's. */
	puts(VERB(ibv_wc_status_str)(IBV_WC_SUCCESS));
}
