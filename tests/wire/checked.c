/* Checked transfers over connections of the CM.
 *
 *     checked serve ADDRESS PORT CLIENTS    one SRQ and one CQ serve all the clients
 *     checked call ADDRESS PORT ROUNDS
 *
 * In each round a client writes a pattern, reads it back, adds to a counter and sends the pattern. */
#include <arpa/inet.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) printf("line %d: %s (%s)\n", __LINE__, #x, strerror(errno)), exit(1); } while (0)
#define LONGEST 70000
#define CLIENTS 4
#define RECEIVES 4

static struct memory {
	struct window {
		uint64_t counter;
		unsigned char bytes[LONGEST];
	} windows[CLIENTS];
	unsigned char receives[RECEIVES][LONGEST];
} memory;

struct grant {
	uint64_t window, rkey;
};

static struct rdma_event_channel *channel;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static struct ibv_srq *srq;

static uint32_t length_of(uint32_t round) { return 1 + round * 7919 % (round % 2 ? LONGEST : 3000); }
static unsigned char byte_of(uint32_t round, uint32_t at) { return round * 31 + at + at / 251; }

static void check_pattern(const unsigned char *bytes, uint32_t round)
{
	for (uint32_t at = 0; at < length_of(round); at++)
		MUST(bytes[at] == byte_of(round, at));
}

static struct rdma_cm_event *expect(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	MUST(!rdma_get_cm_event(channel, &event));
	if (event->event != type)
		printf("got %s, status %d\n", rdma_event_str(event->event), event->status), exit(1);
	return event;
}

static void equip(struct ibv_context *context)
{
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

	MUST((pd = ibv_alloc_pd(context)) && (mr = ibv_reg_mr(pd, &memory, sizeof memory, access)));
	MUST(cq = ibv_create_cq(context, 64, NULL, NULL, 0));
	MUST(srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { RECEIVES, 1 } }));
}

static void make_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = { .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = { 8, 0, 1 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };

	MUST(!rdma_create_qp(id, pd, &attr));
}

static struct ibv_sge piece(void *bytes, uint32_t length) { return (struct ibv_sge){ (uintptr_t)bytes, length, mr->lkey }; }

static void post_receive(int index)
{
	struct ibv_sge sge = piece(memory.receives[index], LONGEST);
	struct ibv_recv_wr wr = { .wr_id = index, .sg_list = &sge, .num_sge = 1 }, *bad;

	MUST(!ibv_post_srq_recv(srq, &wr, &bad));
}

static struct ibv_wc completion(void)
{
	struct ibv_wc wc;

	while (!ibv_poll_cq(cq, 1, &wc))
		usleep(50);
	if (wc.status)
		printf("got %s\n", ibv_wc_status_str(wc.status)), exit(1);
	return wc;
}

static void serve(struct rdma_cm_id *listener, struct sockaddr *address, int clients)
{
	uint32_t qpns[CLIENTS], rounds[CLIENTS] = { 0 };
	struct rdma_cm_event *event;

	MUST(clients <= CLIENTS && !rdma_bind_addr(listener, address));
	equip(listener->verbs);
	for (int index = 0; index < RECEIVES; index++)
		post_receive(index);
	MUST(!rdma_listen(listener, CLIENTS));
	for (int accepted = 0; accepted < clients; rdma_ack_cm_event(event)) {
		MUST(!rdma_get_cm_event(channel, &event));
		if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST)
			continue;
		struct grant grant = { (uintptr_t)&memory.windows[accepted], mr->rkey };
		make_qp(event->id);
		qpns[accepted++] = event->id->qp->qp_num;
		MUST(!rdma_accept(event->id, &(struct rdma_conn_param){ &grant, sizeof grant, 4, 4, .rnr_retry_count = 7 }));
	}
	/* An empty message is a client's last. */
	for (int finished = 0; finished < clients;) {
		struct ibv_wc wc = completion();
		int client = 0;

		while (qpns[client] != wc.qp_num)
			MUST(++client < clients);
		MUST(ntohl(wc.imm_data) == rounds[client]);
		if (wc.byte_len) {
			MUST(wc.byte_len == length_of(rounds[client]));
			check_pattern(memory.receives[wc.wr_id], rounds[client]++);
		} else {
			MUST(memory.windows[client].counter == rounds[client]);
			finished++;
		}
		post_receive(wc.wr_id);
	}
	/* Until a client hangs up, it may still be waiting for an acknowledgement that got lost. */
	for (int gone = 0; gone < clients; rdma_ack_cm_event(event)) {
		MUST(!rdma_get_cm_event(channel, &event));
		gone += event->event == RDMA_CM_EVENT_DISCONNECTED;
	}
}

static void post(struct rdma_cm_id *id, struct ibv_send_wr wr, struct ibv_sge sge)
{
	struct ibv_send_wr *bad;

	wr.sg_list = &sge, wr.num_sge = 1;
	MUST(!ibv_post_send(id->qp, &wr, &bad));
}

static void call(struct rdma_cm_id *id, struct sockaddr *address, uint32_t rounds)
{
	struct window *out = &memory.windows[0], *in = &memory.windows[1];

	MUST(!rdma_resolve_addr(id, NULL, address, 10000));
	rdma_ack_cm_event(expect(RDMA_CM_EVENT_ADDR_RESOLVED));
	MUST(!rdma_resolve_route(id, 10000));
	rdma_ack_cm_event(expect(RDMA_CM_EVENT_ROUTE_RESOLVED));
	equip(id->verbs);
	make_qp(id);
	MUST(!rdma_connect(id, &(struct rdma_conn_param){ NULL, 0, 4, 4, .retry_count = 7, .rnr_retry_count = 7 }));
	struct rdma_cm_event *event = expect(RDMA_CM_EVENT_ESTABLISHED);
	struct grant grant;
	memcpy(&grant, event->param.conn.private_data, sizeof grant);
	rdma_ack_cm_event(event);

	for (uint32_t round = 0; round < rounds; round++) {
		uint32_t length = length_of(round);
		struct ibv_send_wr rdma = { .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { grant.window + 8, grant.rkey } };

		for (uint32_t at = 0; at < length; at++)
			out->bytes[at] = byte_of(round, at);
		post(id, rdma, piece(out->bytes, length));
		rdma.opcode = IBV_WR_RDMA_READ;
		post(id, rdma, piece(in->bytes, length));
		post(id, (struct ibv_send_wr){ .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic = { grant.window, 1, 0, grant.rkey } },
		     piece(&in->counter, 8));
		post(id, (struct ibv_send_wr){ .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(round) }, piece(out->bytes, length));
		for (int posted = 0; posted < 4; posted++)
			completion();
		check_pattern(in->bytes, round);
		MUST(in->counter == round);
	}
	post(id, (struct ibv_send_wr){ .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(rounds) }, piece(out->bytes, 0));
	completion();
	MUST(!rdma_disconnect(id));
	rdma_ack_cm_event(expect(RDMA_CM_EVENT_DISCONNECTED));
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo *found, hints = { .ai_port_space = RDMA_PS_TCP, .ai_flags = RAI_NUMERICHOST | RAI_NOROUTE };
	struct rdma_cm_id *id;

	MUST(argc == 5 && !rdma_getaddrinfo(argv[2], argv[3], &hints, &found));
	MUST((channel = rdma_create_event_channel()) && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	if (!strcmp(argv[1], "serve"))
		serve(id, found->ai_dst_addr, atoi(argv[4]));
	else
		call(id, found->ai_dst_addr, atoi(argv[4]));
}
