/* Several devices in one process. */
#include "../harness/fixture.h"

#include <rdma/rdma_cma.h>

#define THREE .options = "--devices 3", .unopened = true

static void open_number(int place)
{
	char name[16];
	struct ibv_device **list = MADE(ibv_get_device_list(NULL));

	open_device();
	context = MADE(ibv_open_device(list[place]));
	pd = MADE(ibv_alloc_pd(context));
	OK(ibv_query_device(context, &device));
	snprintf(name, sizeof name, "softverbs%d", place);
	CHECK(!strcmp(context->device->name, name));
	EQUAL(device.node_guid, ibv_get_device_guid(list[place]));
	ibv_free_device_list(list);
}

SOLO(each_has_its_own_name_and_guid, THREE)
{
	int count;
	struct ibv_device **list = MADE(ibv_get_device_list(&count));

	CHECK(count == 3 && !list[3]);
	for (int i = 0; i < count; i++) {
		open_number(i);
		CHECK(device.node_guid != ibv_get_device_guid(list[(i + 1) % count]));
	}
}

SOLO(two_of_one_process_talk_and_share_no_keys, THREE)
{
	enum ibv_qp_type types[] = { IBV_QPT_UD, IBV_QPT_UC, IBV_QPT_RC };
	struct end *a, *b;

	for (int t = 0; t < COUNT(types); t++) {
		open_number(0);
		a = END(.type = types[t]);
		open_number(2);
		b = END(.type = types[t]);
		join(a, b);
		carries_a_send(a, b);
		carries_a_send(b, a);
	}
	fill(b->buf, 64 * KiB, 7);
	DO(a, IBV_WR_RDMA_READ, .length = 64 * KiB);
	holds(a->buf, 64 * KiB, 7);
	REFUSED(ibv_create_qp(pd, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC, .send_cq = a->cq, .recv_cq = a->cq }), EINVAL);
	struct ibv_sge foreign = part(b->mr, 0, 8);
	FAILS(a, IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_WRITE, .sges = &foreign, .num_sge = 1);
}

PAIR(different_ones_of_two_sides_talk, THREE)
{
	open_number(1 + side);
	peers_can_talk(CONNECTED());
}

SOLO(they_share_the_limit_on_locked_memory, .options = "--devices 2 --memlock 1M")
{
	new_mr(pages(MiB), MiB, 0);
	open_number(1);
	REFUSED(ibv_reg_mr(pd, pages(4 * KiB), 1, 0), ENOMEM);
}

static struct rdma_cm_id *next_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	CHECK(readable(channel->fd, PATIENCE * 1000));
	OK(rdma_get_cm_event(channel, &event));
	EQUAL(event->event, type);
	struct rdma_cm_id *id = event->id;
	OK(rdma_ack_cm_event(event));
	return id;
}

static void give_qp(struct rdma_cm_id *id)
{
	OK(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } }));
	CHECK(id->qp->context == id->verbs);
}

static struct sockaddr *loopback(struct sockaddr_in *address, int number, in_port_t port)
{
	*address = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = port, .sin_addr = { htonl(0x7f000000 + number) } };
	return (struct sockaddr *)address;
}

SOLO(the_cm_gives_each_a_loopback_address, THREE, .shared_memory = true)
{
	struct rdma_event_channel *serving = MADE(rdma_create_event_channel()), *calling = MADE(rdma_create_event_channel());
	struct rdma_cm_id *listener, *client, *server;
	struct sockaddr_in from, to;
	int count;
	struct ibv_context **contexts = MADE(rdma_get_devices(&count));

	EQUAL(count, 3);
	OK(rdma_create_id(serving, &listener, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(listener, loopback(&to, 3, 0)));
	OK(rdma_listen(listener, 1));
	OK(rdma_create_id(calling, &client, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(client, loopback(&from, 2, 0), loopback(&to, 3, rdma_get_src_port(listener)), 1000));
	next_event(calling, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(client, 1000));
	next_event(calling, RDMA_CM_EVENT_ROUTE_RESOLVED);
	give_qp(client);
	OK(rdma_connect(client, NULL));
	give_qp(server = next_event(serving, RDMA_CM_EVENT_CONNECT_REQUEST));
	CHECK(client->verbs == contexts[1] && server->verbs == contexts[2] && listener->verbs == contexts[2]);
	OK(rdma_accept(server, NULL));
	next_event(calling, RDMA_CM_EVENT_ESTABLISHED);

	struct ibv_recv_wr receive = { .wr_id = 5 }, *bad_receive;
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND }, *bad_send;
	OK(ibv_post_recv(server->qp, &receive, &bad_receive));
	OK(ibv_post_send(client->qp, &send, &bad_send));
	succeeds(server->recv_cq, 5);
}
