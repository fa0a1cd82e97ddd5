/* Every call that can be made to fail does so by its own convention, and works at the next try. */
#include "../harness/faults.h"

#include <rdma/rdma_verbs.h>

/* No call fails with this errno unless a fault is injected. */
#define CODE ENOLINK

/* Arms a fault for the call's first use, sees `failure` come back, and returns the next result. */
#define TWICE(name, failure, ...) ({ \
	int fault_ = arm("call=" #name ",errno=ENOLINK,nth=1"); \
	errno = 0; \
	EQUAL((intptr_t)name(__VA_ARGS__), failure); \
	EQUAL(errno, CODE); \
	__auto_type again_ = name(__VA_ARGS__); \
	FIRED(fault_, 1); \
	OK(softverbs_fault_clear(fault_)); \
	again_; \
})
#define OR_NULL(name, ...) MADE(TWICE(name, 0, __VA_ARGS__))
#define OR_ERRNO(name, ...) OK(TWICE(name, CODE, __VA_ARGS__))
#define OR_MINUS_ONE(name, ...) OK(TWICE(name, -1, __VA_ARGS__))
/* For a call that the arguments or the state would not let succeed. */
#define THEN_OTHERWISE(name, failure, ...) ((void)TWICE(name, failure, __VA_ARGS__))

/* Not every header declares these. */
int ibv_query_gid_type(struct ibv_context *, uint8_t, unsigned, int *);
int ibv_query_port_speed(struct ibv_context *, uint32_t, uint64_t *);
int rdma_resolve_addrinfo(struct rdma_cm_id *, const char *, const char *, const struct rdma_addrinfo *);
int rdma_query_addrinfo(struct rdma_cm_id *, struct rdma_addrinfo **);
int rdma_write_cm_event(struct rdma_cm_id *, enum rdma_cm_event_type, int, uint64_t);

SOLO(devices_and_queries, .unopened = true)
{
	int count = 7, fault = arm("call=ibv_get_device_list"), type;
	REFUSED(ibv_get_device_list(&count), ENOMEM);
	EQUAL(count, 0);
	OK(softverbs_fault_clear(fault));

	OR_ERRNO(ibv_fork_init);
	context = OR_NULL(ibv_open_device, OR_NULL(ibv_get_device_list, &count)[0]);
	union ibv_gid gid;
	struct ibv_gid_entry entries[16];
	__be16 pkey;
	OR_ERRNO(ibv_query_device, context, &device);
	OR_ERRNO(ibv_query_device_ex, context, NULL, &(struct ibv_device_attr_ex){ 0 });
	OR_ERRNO(ibv_query_port, context, 1, &port);
	OR_ERRNO(ibv_query_port_speed, context, 1, &(uint64_t){ 0 });
	OR_MINUS_ONE(ibv_query_gid, context, 1, 0, &gid);
	OR_MINUS_ONE(ibv_query_gid_type, context, 1, 0, &type);
	OR_ERRNO(ibv_query_gid_ex, context, 1, 0, entries, 0);
	CHECK(TWICE(ibv_query_gid_table, -CODE, context, entries, COUNT(entries), 0) > 0);
	OR_MINUS_ONE(ibv_query_pkey, context, 1, 0, &pkey);
	OR_MINUS_ONE(ibv_get_pkey_index, context, 1, pkey);
	OR_ERRNO(ibv_query_rt_values_ex, context, &(struct ibv_values_ex){ .comp_mask = IBV_VALUES_MASK_RAW_CLOCK });
	OR_MINUS_ONE(ibv_close_device, context);
}

SOLO(domains_and_memory)
{
	struct ibv_pd *own = OR_NULL(ibv_alloc_pd, context);
	struct ibv_td *td = OR_NULL(ibv_alloc_td, context, &(struct ibv_td_init_attr){ 0 });
	OK(ibv_dealloc_pd(OR_NULL(ibv_alloc_parent_domain, context, &(struct ibv_parent_domain_init_attr){ .pd = own })));
	OR_ERRNO(ibv_dealloc_td, td);
	OR_ERRNO(ibv_dealloc_pd, own);

	uint8_t *buf = pages(4096);
	/* The header picks another function for flags that the compiler cannot see. */
	volatile unsigned access = IBV_ACCESS_LOCAL_WRITE;
	struct ibv_mr *mr = OR_NULL(ibv_reg_mr, pd, buf, 4096, access);
	OK(ibv_dereg_mr(OR_NULL(ibv_reg_mr, pd, buf, 4096, 0)));
	OK(ibv_dereg_mr(OR_NULL(ibv_reg_mr_iova, pd, buf, 4096, 0, 0)));
	OK(TWICE(ibv_rereg_mr, IBV_REREG_MR_ERR_CMD, mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0));
	OR_ERRNO(ibv_dereg_mr, mr);
	OK(ibv_dereg_mr(OR_NULL(ibv_alloc_null_mr, pd)));
	mr = new_mr(buf, 4096, IBV_ACCESS_ON_DEMAND);
	struct ibv_sge sge = part(mr, 0, 8);
	OR_ERRNO(ibv_advise_mr, pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1);
	OK(ibv_dereg_mr(mr));

	struct ibv_dm *dm = OR_NULL(ibv_alloc_dm, context, &(struct ibv_alloc_dm_attr){ .length = 64 });
	OR_ERRNO(ibv_memcpy_to_dm, dm, 0, buf, 8);
	OR_ERRNO(ibv_memcpy_from_dm, buf, dm, 0, 8);
	OK(ibv_dereg_mr(OR_NULL(ibv_reg_dm_mr, pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED)));
	OR_ERRNO(ibv_free_dm, dm);

	void *(*ibv_alloc_buf)(struct ibv_pd *, size_t, void **) = dlsym(RTLD_DEFAULT, "ibv_alloc_buf"), *handle;
	struct ibv_mr *(*ibv_reg_buf_mr)(struct ibv_pd *, void *, void *, size_t, int) = dlsym(RTLD_DEFAULT, "ibv_reg_buf_mr");
	buf = OR_NULL(ibv_alloc_buf, pd, 4096, &handle);
	OK(ibv_dereg_mr(OR_NULL(ibv_reg_buf_mr, pd, handle, buf, 4096, 0)));
}

SOLO(queues)
{
	struct ibv_comp_channel *channel = OR_NULL(ibv_create_comp_channel, context);
	struct ibv_cq *cq = OR_NULL(ibv_create_cq, context, 8, NULL, channel, 0);
	OR_ERRNO(ibv_resize_cq, cq, 16);
	struct ibv_srq *srq = OR_NULL(ibv_create_srq, pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } });
	OR_ERRNO(ibv_query_srq, srq, &(struct ibv_srq_attr){ 0 });
	THEN_OTHERWISE(ibv_get_srq_num, CODE, srq, &(uint32_t){ 0 });
	struct ibv_recv_wr wr = { 0 }, *bad = NULL;
	OR_ERRNO(ibv_post_srq_recv, srq, &wr, &bad);
	CHECK(bad == &wr);
	OR_ERRNO(ibv_modify_srq, srq, &(struct ibv_srq_attr){ .srq_limit = 2 }, IBV_SRQ_LIMIT);
	struct ibv_async_event event;
	OR_MINUS_ONE(ibv_get_async_event, context, &event);
	ibv_ack_async_event(&event);

	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	struct ibv_qp *qp = OR_NULL(ibv_create_qp, pd, &init);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	OR_ERRNO(ibv_modify_qp, qp, &attr, required(IBV_QPT_UD, IBV_QPS_INIT));
	OR_ERRNO(ibv_query_qp, qp, &attr, IBV_QP_STATE, &init);
	union ibv_gid group = { .raw = { 0xff, 0x0e, [15] = 1 } };
	OR_ERRNO(ibv_attach_mcast, qp, &group, 0xc000);
	OR_ERRNO(ibv_detach_mcast, qp, &group, 0xc000);

	OR_ERRNO(ibv_req_notify_cq, cq, 0);
	OR_ERRNO(ibv_post_recv, qp, &wr, &bad);
	OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	OR_MINUS_ONE(ibv_get_cq_event, channel, &cq, &(void *){ NULL });
	ibv_ack_cq_events(cq, 1);
	EQUAL(TWICE(ibv_poll_cq, -CODE, cq, 2, (struct ibv_wc[2]){ 0 }), 1);
	OR_ERRNO(ibv_destroy_qp, qp);

	struct ibv_xrcd *domain = OR_NULL(ibv_open_xrcd, context, &(struct ibv_xrcd_init_attr){
		IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT });
	qp = OR_NULL(ibv_create_qp_ex, context, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain });
	OK(ibv_destroy_qp(OR_NULL(ibv_open_qp, context, &(struct ibv_qp_open_attr){
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = qp->qp_num, .xrcd = domain, .qp_type = IBV_QPT_XRC_RECV })));
	OK(ibv_destroy_qp(qp));
	OR_ERRNO(ibv_close_xrcd, domain);
	OR_ERRNO(ibv_destroy_srq, srq);
	OR_ERRNO(ibv_destroy_cq, cq);
	OR_ERRNO(ibv_destroy_comp_channel, channel);
}

SOLO(addresses_and_windows)
{
	struct end *a = END(.type = IBV_QPT_UD), *b = END(.type = IBV_QPT_UD);
	join(a, b);
	OR_ERRNO(ibv_destroy_ah, ({ static struct ibv_ah *ah; ah = ah ?: OR_NULL(ibv_create_ah, pd, &a->attr.ah_attr); }));
	receive(b, 1, 0, 100);
	DO(a, IBV_WR_SEND);
	struct ibv_wc wc = succeeds(b->cq, 1);
	OR_MINUS_ONE(ibv_init_ah_from_wc, context, 1, &wc, (void *)b->buf, &(struct ibv_ah_attr){ 0 });
	OR_NULL(ibv_create_ah_from_wc, pd, &wc, (void *)b->buf, 1);

	join(a = END(.access = FULL_ACCESS | IBV_ACCESS_MW_BIND), END());
	struct ibv_mw *window = OR_NULL(ibv_alloc_mw, pd, IBV_MW_TYPE_1);
	OR_ERRNO(ibv_bind_mw, a->qp, window, &(struct ibv_mw_bind){
		1, IBV_SEND_SIGNALED, { a->mr, (uintptr_t)a->buf, 8, IBV_ACCESS_REMOTE_READ } });
	succeeds(a->cq, 1);
	OR_ERRNO(ibv_dealloc_mw, window);
}

SOLO(posts_and_extended_polls)
{
	struct ibv_cq_ex *cq = OR_NULL(ibv_create_cq_ex, context, &(struct ibv_cq_init_attr_ex){ .cqe = 8 });
	struct end *a = END(.cq = ibv_cq_ex_to_cq(cq), .more_ops = IBV_QP_EX_WITH_SEND), *b = END();
	join(a, b);
	struct ibv_send_wr wr = { .wr_id = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED }, *bad = NULL;
	OR_ERRNO(ibv_post_send, a->qp, &wr, &bad);
	CHECK(bad == &wr);

	/* The batch that fails is dropped, and the next can begin. */
	use_wr_api = true;
	int fault = arm("call=ibv_wr_complete,errno=ENOLINK,nth=1");
	EQUAL(try_post(a, OP(IBV_WR_RDMA_WRITE, .id = 2)), CODE);
	POST(a, IBV_WR_RDMA_WRITE, .id = 3);
	FIRED(fault, 1);

	struct ibv_poll_cq_attr none = { 0 };
	int found = TWICE(ibv_start_poll, CODE, cq, &none);
	UNTIL(!found || !(found = ibv_start_poll(cq, &none)));
	EQUAL(cq->wr_id, 1);
	found = TWICE(ibv_next_poll, CODE, cq);
	UNTIL(!found || !(found = ibv_next_poll(cq)));
	EQUAL(cq->wr_id, 3);
	ibv_end_poll(cq);
}

static struct rdma_cm_id *takes(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	OR_MINUS_ONE(rdma_get_cm_event, channel, &event);
	struct rdma_cm_id *id = event->id;
	EQUAL(event->event, type);
	OR_MINUS_ONE(rdma_ack_cm_event, event);
	return id;
}

SOLO(the_connection_manager, .unopened = true)
{
	rdma_free_devices(OR_NULL(rdma_get_devices, NULL));
	struct rdma_event_channel *passive = OR_NULL(rdma_create_event_channel), *active = rdma_create_event_channel();
	struct rdma_cm_id *listener, *client, *server;
	struct rdma_addrinfo *info;
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	OR_MINUS_ONE(rdma_getaddrinfo, "127.0.0.1", "7471", NULL, &info);
	OR_MINUS_ONE(rdma_create_id, passive, &listener, NULL, RDMA_PS_TCP);
	OR_MINUS_ONE(rdma_set_option, listener, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){ 0 }, sizeof(int));
	OR_MINUS_ONE(rdma_bind_addr, listener, info->ai_dst_addr);
	OR_MINUS_ONE(rdma_listen, listener, 1);
	THEN_OTHERWISE(rdma_get_request, -1, listener, &server);

	OK(rdma_create_id(passive, &client, NULL, RDMA_PS_TCP));
	OR_MINUS_ONE(rdma_migrate_id, client, active);
	OR_MINUS_ONE(rdma_resolve_addr, client, NULL, info->ai_dst_addr, 1000);
	takes(active, RDMA_CM_EVENT_ADDR_RESOLVED);
	OR_MINUS_ONE(rdma_resolve_route, client, 1000);
	takes(active, RDMA_CM_EVENT_ROUTE_RESOLVED);
	OR_MINUS_ONE(rdma_init_qp_attr, client, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, &(int){ 0 });
	THEN_OTHERWISE(rdma_set_local_ece, -1, client, &(struct ibv_ece){ 0 });
	OR_MINUS_ONE(rdma_create_srq, client, NULL, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } });
	OR_MINUS_ONE(rdma_create_qp, client, NULL, &init);
	OR_MINUS_ONE(rdma_connect, client, NULL);
	server = takes(passive, RDMA_CM_EVENT_CONNECT_REQUEST);
	THEN_OTHERWISE(rdma_get_remote_ece, -1, server, &(struct ibv_ece){ 0 });
	OK(rdma_create_qp(server, NULL, &(struct ibv_qp_init_attr){ .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC }));
	OR_MINUS_ONE(rdma_accept, server, NULL);
	takes(active, RDMA_CM_EVENT_ESTABLISHED);
	takes(passive, RDMA_CM_EVENT_ESTABLISHED);
	THEN_OTHERWISE(rdma_establish, -1, client);
	THEN_OTHERWISE(rdma_notify, -1, server, IBV_EVENT_COMM_EST);
	THEN_OTHERWISE(rdma_reject, -1, server, NULL, 0);
	OR_MINUS_ONE(rdma_disconnect, client);
	takes(passive, RDMA_CM_EVENT_DISCONNECTED);
	THEN_OTHERWISE(rdma_write_cm_event, -1, server, RDMA_CM_EVENT_ADDR_CHANGE, 0, 0);
	OR_MINUS_ONE(rdma_destroy_id, listener);

	OR_MINUS_ONE(rdma_create_ep, &client, info, NULL, NULL);
	OK(rdma_create_id(active, &client, NULL, RDMA_PS_UDP));
	THEN_OTHERWISE(rdma_resolve_addrinfo, -1, client, "127.0.0.1", "7471", NULL);
	THEN_OTHERWISE(rdma_query_addrinfo, -1, client, &info);
	struct sockaddr_in group = { .sin_family = AF_INET, .sin_addr = { htonl(0xef010203) } };
	THEN_OTHERWISE(rdma_join_multicast, -1, client, (void *)&group, NULL);
	THEN_OTHERWISE(rdma_leave_multicast, -1, client, (void *)&group);
}

SOLO(a_failed_destruction_leaves_the_object_in_use)
{
	struct end *e = END();
	arm("call=ibv_destroy_qp,errno=EIO");
	EQUAL(ibv_destroy_qp(e->qp), EIO);
	EQUAL(ibv_destroy_cq(e->cq), EBUSY);
}
