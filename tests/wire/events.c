/* Prints the connection manager's events until it is killed.
 *
 *     events listen ADDRESS PORT    accepts every request
 *     events dial ADDRESS PORT      connects, and offers the same QP number in every run
 *     events write ADDRESS PORT     connects with a QP, and posts a write that nobody answers */
#include "../conformance/samples/rig.h"

#include <rdma/rdma_cma.h>

static void connect_with(struct rdma_cm_id *id, int has_qp)
{
	struct ibv_qp_init_attr attr = { .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	uint8_t for_ever = 0;

	MUST(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &for_ever, 1));
	MUST(!has_qp || !rdma_create_qp(id, NULL, &attr));
	MUST(!rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 0x123456 }));
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo *found, hints = { .ai_port_space = RDMA_PS_TCP, .ai_flags = RAI_NUMERICHOST };
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE }, *bad;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event *got;
	struct rdma_cm_id *id;
	uint32_t qpn = 0x654321;

	MUST(argc == 4 && !rdma_getaddrinfo(argv[2], argv[3], &hints, &found));
	MUST(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	if (!strcmp(argv[1], "listen"))
		MUST(!rdma_bind_addr(id, found->ai_dst_addr) && !rdma_listen(id, 4));
	else
		MUST(!rdma_resolve_addr(id, NULL, found->ai_dst_addr, 10000));
	for (; !rdma_get_cm_event(channel, &got); rdma_ack_cm_event(got)) {
		if (got->event == RDMA_CM_EVENT_ADDR_RESOLVED)
			MUST(!rdma_resolve_route(id, 10000));
		else if (got->event == RDMA_CM_EVENT_ROUTE_RESOLVED)
			connect_with(id, !strcmp(argv[1], "write"));
		else if (got->event == RDMA_CM_EVENT_CONNECT_REQUEST)
			MUST(!rdma_accept(got->id, &(struct rdma_conn_param){ .qp_num = qpn++ }));
		else if (got->event == RDMA_CM_EVENT_CONNECT_RESPONSE)
			MUST(!rdma_establish(id));
		else if (got->event == RDMA_CM_EVENT_ESTABLISHED && id->qp)
			MUST(!ibv_post_send(id->qp, &write, &bad));
		printf("%s %d\n", rdma_event_str(got->event) + strlen("RDMA_CM_EVENT_"), got->status), fflush(stdout);
	}
	return 1;
}
