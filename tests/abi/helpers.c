/*
 * Prints the answers of the functions that need no device, and on stderr which library gave them.
 * It finds them as NCCL does, by name and version, so it runs on the system's libraries too.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <rdma/ib_user_sa.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

static void *verbs, *cm;

static void *find(void *library, const char *name, const char *version)
{
	void *function = dlvsym(library, name, version);

	assert(function);
	return function;
}

/* Values that rdma-core 44 names, and some that no release does. */
static void names(void *library, const char *name, const char *version, int last)
{
	const char *(*function)(int) = find(library, name, version);

	for (int value = -2; value <= last; value++)
		printf("%s(%d) = %s\n", name, value, function(value));
	printf("%s(1000) = %s\n", name, function(1000));
}

static void rates(const char *name, const char *version, int last)
{
	int (*function)(int) = find(verbs, name, version);
	int none = function(-1);

	printf("%s(-1) = %d\n", name, none);
	for (int value = 0; value <= last; value++)
		if (function(value) != none)
			printf("%s(%d) = %d\n", name, value, function(value));
}

/* Converts an input in which no two bytes are alike. */
static void *copy(const char *name, const char *version)
{
	static _Alignas(8) unsigned char from[256], to[256];
	void (*function)(void *, void *) = find(verbs, name, version);

	for (int i = 0; i < 256; i++)
		from[i] = i + 1;
	memset(to, 0, sizeof(to));
	function(to, from);
	printf("\n%s:", name);
	return to;
}

static void dump(const void *bytes, size_t size)
{
	for (size_t i = 0; i < size; i++)
		printf(" %02x", ((const unsigned char *)bytes)[i]);
}

/* The bytes from one member to another, which must have no padding between them. */
#define SPAN(pointer, first, last) \
	dump(&(pointer)->first, (char *)(&(pointer)->last + 1) - (char *)&(pointer)->first)

static void dump_address(struct ibv_ah_attr *address)
{
	SPAN(address, grh.dgid, grh.traffic_class);
	SPAN(address, dlid, port_num);
}

static void copies(void)
{
	struct ibv_sa_path_rec *path;
	struct ibv_qp_attr *qp;

	dump_address(copy("ibv_copy_ah_attr_from_kern", "IBVERBS_1.1"));
	dump(copy("ibv_copy_path_rec_to_kern", "IBVERBS_1.0"), sizeof(struct ib_user_path_rec));

	path = copy("ibv_copy_path_rec_from_kern", "IBVERBS_1.0");
	SPAN(path, dgid, traffic_class);
	SPAN(path, reversible, numb_path);
	SPAN(path, pkey, preference);

	qp = copy("ibv_copy_qp_attr_from_kern", "IBVERBS_1.0");
	SPAN(qp, qp_state, cap);
	dump_address(&qp->ah_attr);
	dump_address(&qp->alt_ah_attr);
	SPAN(qp, pkey_index, alt_timeout);
}

static void files(void)
{
	int (*read_file)(const char *, const char *, char *, size_t) =
		find(verbs, "ibv_read_sysfs_file", "IBVERBS_1.0");
	const char *(*sysfs)(void) = find(verbs, "ibv_get_sysfs_path", "IBVERBS_1.0");
	char text[16];

	printf("\n%s\n", sysfs());
	for (size_t size = 1; size < 9; size++) {
		int length = read_file("/proc/sys", "kernel/ostype", text, size);

		printf("in %zu bytes: %d %s\n", size, length, length < 0 ? "" : text);
	}
	assert(read_file("/proc", "absent", text, sizeof(text)) == -1 && errno == ENOENT);
}

int main(void)
{
	Dl_info library;

	verbs = dlopen("libibverbs.so.1", RTLD_NOW);
	cm = dlopen("librdmacm.so.1", RTLD_NOW);
	assert(verbs && cm && dladdr(find(cm, "rdma_event_str", "RDMACM_1.0"), &library));
	fputs(library.dli_fname, stderr);

	names(verbs, "ibv_node_type_str", "IBVERBS_1.1", IBV_NODE_UNSPECIFIED);
	names(verbs, "ibv_port_state_str", "IBVERBS_1.1", IBV_PORT_ACTIVE_DEFER);
	names(verbs, "ibv_event_type_str", "IBVERBS_1.1", IBV_EVENT_WQ_FATAL);
	names(verbs, "ibv_wc_status_str", "IBVERBS_1.1", IBV_WC_TM_RNDV_INCOMPLETE);
	names(cm, "rdma_event_str", "RDMACM_1.0", RDMA_CM_EVENT_TIMEWAIT_EXIT);
	rates("ibv_rate_to_mult", "IBVERBS_1.0", IBV_RATE_1200_GBPS);
	rates("ibv_rate_to_mbps", "IBVERBS_1.1", IBV_RATE_1200_GBPS);
	rates("mult_to_ibv_rate", "IBVERBS_1.0", 480);
	rates("mbps_to_ibv_rate", "IBVERBS_1.1", 1275000);
	copies();
	files();
	return 0;
}
