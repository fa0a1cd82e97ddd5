/* Races that a device which finishes inside the post never shows. Usage: races NAME racy|mended */
#include "../conformance/samples/rig.h"

enum { ROUNDS = 16 };

static int is_mended;

static int buffer_reused_early(void)
{
	struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);

	join(&a, &b);
	for (char round = 1; round <= ROUNDS; round++) {
		MUST(!post_recv(&b, part(b.mr, 0, 1)));
		a.buf[0] = round;
		MUST(!post_send(&a, part(a.mr, 0, 1), IBV_SEND_SIGNALED));
		if (!is_mended)
			a.buf[0] = 0;
		succeeds(a.cq);
		succeeds(b.cq);
		if (b.buf[0] != round)
			return 1;
	}
	return 0;
}

static int no_poll_after_arming(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(ctx);
	struct end a = end_on(IBV_QPT_RC, ibv_create_cq(ctx, 8, NULL, channel, 0), NULL), b = end_new(IBV_QPT_RC);
	struct ibv_cq *cq;
	void *unused;

	join(&a, &b);
	for (int round = 0; round < ROUNDS; round++) {
		MUST(!post_rdma(&a, IBV_WR_RDMA_WRITE, part(a.mr, 0, 8), b.buf, b.mr->rkey));
		while (ibv_poll_cq(a.cq, 1, &wc) == 0) {
			MUST(!ibv_req_notify_cq(a.cq, 0));
			if (is_mended && ibv_poll_cq(a.cq, 1, &wc) == 1)
				break;
			if (!readable(channel->fd, is_mended ? 60000 : 300))
				return ibv_poll_cq(a.cq, 1, &wc) == 1;
			MUST(!ibv_get_cq_event(channel, &cq, &unused));
			ibv_ack_cq_events(cq, 1);
		}
	}
	return 0;
}

/* The answer to a request can be there before the request's own completion is. */
static int assumed_order(void)
{
	struct end client = end_new(IBV_QPT_RC), server = end_new(IBV_QPT_RC);

	join(&client, &server);
	for (int round = 0; round < ROUNDS; round++) {
		MUST(!post_recv(&server, part(server.mr, 0, 8)) && !post_recv(&client, part(client.mr, 8, 8)));
		MUST(!post_send(&client, part(client.mr, 0, 8), IBV_SEND_SIGNALED));
		succeeds(server.cq);
		MUST(!post_send(&server, part(server.mr, 8, 8), IBV_SEND_SIGNALED));
		succeeds(server.cq);
		succeeds(client.cq);
		enum ibv_wc_opcode first = wc.opcode;
		succeeds(client.cq);
		if (is_mended ? (first ^ wc.opcode) != IBV_WC_RECV : first != IBV_WC_SEND)
			return 1;
	}
	return 0;
}

/* As in https://github.com/ofiwg/libfabric/issues/5653 */
static int opcode_of_a_flush(void)
{
	struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);

	join(&a, &b);
	MUST(!post_recv(&a, part(a.mr, 0, 8)));
	MUST(!ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	MUST(!strcmp(next(a.cq), "WR_FLUSH_ERR"));
	return is_mended ? wc.qp_num != a.qp->qp_num : wc.opcode != IBV_WC_RECV;
}

/* Returns the GRH of a datagram that has just been received. */
static char *receive_datagram(void)
{
	struct end a = end_new(IBV_QPT_UD), b = end_new(IBV_QPT_UD);

	join(&a, &b);
	MUST(!post_recv(&b, part(b.mr, 0, 48)) && !post_datagram(&a, part(a.mr, 0, 8), b.qp->qp_num, QKEY));
	succeeds(b.cq);
	MUST(wc.src_qp == a.qp->qp_num);
	return b.buf;
}

static int misreads_the_sender(char *grh)
{
	struct ibv_ah_attr back;

	MUST(!ibv_init_ah_from_wc(ctx, 1, &wc, (struct ibv_grh *)grh, &back));
	return memcmp(&back.grh.dgid, &gid, sizeof gid) != 0;
}

static int bytes_before_an_ipv4_header(void)
{
	char *grh = receive_datagram();

	return is_mended ? misreads_the_sender(grh) : grh[0] != 0;
}

static int ip_version_from_the_first_byte(void)
{
	char *grh = receive_datagram();

	return is_mended ? misreads_the_sender(grh) : (grh[0] & 0xf0) == 0x60;
}

#include "ordering.h"

#define RACE(name) \
	if (!strcmp(argv[1], #name)) \
		return name() ? 3 : 0;

int main(int argc, char **argv)
{
	MUST(argc == 3);
	is_mended = !strcmp(argv[2], "mended");
	open_device();
	RACE(buffer_reused_early)
	RACE(no_poll_after_arming)
	RACE(assumed_order)
	RACE(opcode_of_a_flush)
	RACE(bytes_before_an_ipv4_header)
	RACE(ip_version_from_the_first_byte)
	RACE(write_after_read)
	RACE(result_forwarded)
	RACE(last_byte_polled)
	RACE(flag_after_data)
	return 2;
}
