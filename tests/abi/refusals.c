/* Each verb that the device lacks fails in its own convention, with EOPNOTSUPP. */
#include <assert.h>
#include <infiniband/verbs.h>

/* These came after the headers that the tests use. */
int ibv_dm_export_dmabuf_fd(struct ibv_dm *dm);
void *ibv_create_comp_cntr(struct ibv_context *context, void *attr);
int ibv_destroy_comp_cntr(void *counter);
void *ibv_alloc_dmah(struct ibv_context *context, void *attr);
/* A provider would call this. */
int ibv_cmd_dealloc_pd(struct ibv_pd *pd);

#define REFUSED(call, failure) (errno = 0, assert((call) == (failure) && errno == EOPNOTSUPP))

int main(void)
{
	struct ibv_ece ece = { 0 };

	REFUSED(ibv_import_device(0), NULL);
	REFUSED(ibv_import_pd(NULL, 0), NULL);
	REFUSED(ibv_import_mr(NULL, 0), NULL);
	REFUSED(ibv_import_dm(NULL, 0), NULL);
	REFUSED(ibv_reg_dmabuf_mr(NULL, 0, 4096, 0, -1, 0), NULL);
	REFUSED(ibv_dm_export_dmabuf_fd(NULL), -1);
	REFUSED(ibv_query_ece(NULL, &ece), EOPNOTSUPP);
	REFUSED(ibv_set_ece(NULL, &ece), EOPNOTSUPP);
	REFUSED(ibv_resolve_eth_l2_from_gid(NULL, NULL, NULL, NULL), -EOPNOTSUPP);
	REFUSED(ibv_create_comp_cntr(NULL, NULL), NULL);
	REFUSED(ibv_destroy_comp_cntr(NULL), EOPNOTSUPP);
	REFUSED(ibv_alloc_dmah(NULL, NULL), NULL);
	REFUSED(ibv_cmd_dealloc_pd(NULL), EOPNOTSUPP);
	return 0;
}
