/* A worker of the soak. Most look at their CQ only after an event, so a lost wake-up is a hang. The others
 * never arm it, and poll. */
#include "worker.h"

#include <sys/prctl.h>

struct end ends[MOST_WORKERS];
struct seat *seat;
uint32_t life;
struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_comp_channel *channel;
struct ibv_cq *cq;
struct ibv_srq *srq;
struct ibv_ah_attr route;
struct ibv_mr *stock_mr;
uint8_t (*stock)[ROOM];
bool is_posted[STOCK], is_auditing;

struct end datagrams, auditors[2];
struct ibv_ah *ah;
uint8_t *datagram;

/* Streams. Requests take another path once many have gone to a target that keeps polling. */

static void poll_for_a_while(void)
{
	seat->polls_until = now() + 0.001;
	while (now() < seat->polls_until) {
		obey();
		drain();
	}
}

static void stream(int other)
{
	struct seat *theirs = &board->seats[other];
	struct end *e = &ends[other];
	uint32_t first = e->posted;

	while (now() < theirs->polls_until && !e->has_failed) {
		/* A signal is to find the stream in full flow. */
		if (e->posted - first > 64)
			obey();
		if (e->posted - e->completed < WINDOW)
			post_request(e, theirs->freeze || roll(2) ? IBV_WR_RDMA_WRITE : IBV_WR_SEND_WITH_IMM);
		else if (polls())
			drain();
		else
			serve();
	}
	tally(IN_STREAMS, e->posted - first);
}

/* Stopped peers */

/* A stopped worker must serve a request over shared memory, and then its connection must be easy to get rid
 * of. Says whether both have happened in this calm. */
static bool has_done_without(int other, bool is_connected, uint32_t calm)
{
	static uint32_t done_in[MOST_WORKERS];
	struct end *e = &ends[other];

	if (done_in[other] == calm)
		return true;
	bool needs_receive = e->completed != e->posted && takes_receive(e->requests[e->completed % WINDOW].opcode);
	if (e->calm_of_any == calm)
		tally(SERVED_BY_FROZEN, 1);
	else if (is_connected && !is_wired(side) && !is_wired(other) && !is_doomed(e->partner) && !needs_receive)
		return false;
	close_end(e);
	tally(DROPPED_FROZEN, is_connected);
	done_in[other] = calm;
	return true;
}

/* A life */

static void open_shop(void)
{
	struct ibv_device **list = MADE(ibv_get_device_list(NULL));

	context = MADE(ibv_open_device(list[0]));
	ibv_free_device_list(list);
	pd = MADE(ibv_alloc_pd(context));
	channel = MADE(ibv_create_comp_channel(context));
	OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	OK(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
	cq = MADE(ibv_create_cq(context, cq_size(), NULL, channel, 0));
	if (!polls())
		OK(ibv_req_notify_cq(cq, 0));
	srq = MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { .max_wr = STOCK, .max_sge = 1 } }));
	stock = fresh((STOCK + 1) * ROOM);
	stock_mr = MADE(ibv_reg_mr(pd, stock, (STOCK + 1) * ROOM, IBV_ACCESS_LOCAL_WRITE));
	for (int slot = 0; slot < STOCK; slot++)
		restock(slot);

	route = (struct ibv_ah_attr){ .port_num = 1, .is_global = 1, .grh = { .sgid_index = 1, .hop_limit = 1 } };
	OK(ibv_query_gid(context, 1, 1, &route.grh.dgid));
	ah = MADE(ibv_create_ah(pd, &route));
	datagram = stock[STOCK];
	datagrams.qp = new_qp(IBV_QPT_UD, true);
	bring_up(&datagrams, 0, 0);
	seat->datagram_qpn = datagrams.qp->qp_num;
}

/* Every receive must still be in the SRQ, once. */
static void audit(void)
{
	is_auditing = true;
	flush(&datagrams);
	for (int i = 0; i < 2; i++)
		auditors[i].qp = new_qp(IBV_QPT_RC, true);
	for (int i = 0; i < 2; i++)
		bring_up(&auditors[i], auditors[!i].qp->qp_num, 0);
	for (uint32_t i = 0; i <= STOCK; i++) {
		post(&auditors[0], (struct ibv_send_wr){ .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = i }, (struct ibv_sge){ 0 });
		UNTIL(serve() && auditors[0].completed > i);
	}
	drain();
	EQUAL(auditors[1].received, STOCK);
	CHECK(auditors[0].has_failed);
}

static void close_shop(void)
{
	for (int other = 0; other < board->workers; other++)
		if (ends[other].qp)
			close_end(&ends[other]);
	audit();
	OK(ibv_destroy_qp(datagrams.qp) | ibv_destroy_qp(auditors[0].qp) | ibv_destroy_qp(auditors[1].qp));
	OK(ibv_destroy_ah(ah) | ibv_destroy_srq(srq) | ibv_destroy_cq(cq) | ibv_dereg_mr(stock_mr));
	OK(ibv_destroy_comp_channel(channel) | ibv_dealloc_pd(pd) | ibv_close_device(context));
	/* Pages that came back while the library's thread was busy are a private mapping of its file. */
	OK(munmap(stock, (STOCK + 1) * ROOM));
	clear_graves();
}

/* What it holds must be in proportion to the workers that live, not to those that have. */
static bool has_let_go(void)
{
	return count_lines("/proc/self/maps", "memfd:softverbs") <= 16 * board->workers &&
	       count_entries("/proc/self/fd") <= 32 + 8 * board->workers;
}

void work(int number, uint32_t its_life)
{
	int descriptors = count_entries("/proc/self/fd"), status;

	OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	seat = &board->seats[side = number];
	life = its_life;
	seed_rolls(mix(board->seed) + ((uint64_t)life << 8) + side);
	OK(setenv("SOFTVERBS_LINK", is_wired(side) ? "udp" : "auto", true));
	OK(setenv("SOFTVERBS_MAP_MEMORY", maps_memory() ? "1" : "0", true));
	open_shop();
	for (; seat->order != LEAVE; serve()) {
		uint32_t calm = board->calm, reached = 0, qpn = board->seats[roll(board->workers)].datagram_qpn;

		obey();
		for (int i = 0, first = roll(board->workers); i < board->workers; i++) {
			int other = (first + i) % board->workers;
			struct end *e = &ends[other];
			if (other == side)
				continue;
			bool is_connected = tend(other);
			for (int burst = roll(WINDOW + 1); is_connected && burst-- && e->posted - e->completed < WINDOW;)
				post_request(e, choose_opcode(other));
			if (is_connected && !is_wired(side) && !is_wired(other))
				stream(other);
			if (calm % 2 && board->seats[other].freeze == calm)
				reached += has_done_without(other, is_connected, calm);
			else
				reached += is_connected && e->calm == calm;
		}
		if (polls() && !roll(24))
			poll_for_a_while();
		if (qpn && datagrams.posted == datagrams.completed)
			post_datagram(qpn);
		if (calm % 2 == 0)
			do_mischief();
		else if (reached == board->workers - 1u && seat->calm != calm && has_let_go())
			seat->calm = calm;
		while (waitpid(-1, &status, WNOHANG) > 0)
			EQUAL(status, 0);
		usleep(roll(500));
	}
	close_shop();
	EQUAL(count_entries("/proc/self/fd"), descriptors);
	EQUAL(count_lines("/proc/self/maps", "memfd:softverbs"), 0);
	UNTIL(count_entries("/proc/self/task") == 1);
	exit(0);
}
