/* A worker of the soak. Most look at their CQ only after an event, so a lost wake-up is a hang. The others
 * never arm it, and poll. */
#include "soak.h"

#include <sys/prctl.h>
#include <sys/syscall.h>

enum {
	WINDOW = 4,   /* requests in flight on a connection */
	RECEIVES = 3, /* of a QP that has its own */
	STOCK = 24,   /* of the SRQ */
	/* Longer than the chunks in which bytes move. */
	ROOM = 1200 * KiB,
	CONSTANT = 32 * KiB,
	GRH = 40,
	QKEY = 0x50a4,
};

/* What a peer's rkey reaches. */
struct exposed {
	uint8_t scratch[WINDOW][ROOM], constant[CONSTANT];
	uint64_t counter;
};

/* What only lkeys reach. */
struct private {
	uint8_t sent[WINDOW][ROOM], received[RECEIVES][ROOM];
};

struct payload {
	uint32_t seed, length;
};

/* One end of a connection. */
static struct end {
	uint32_t serial, partner;
	struct ibv_qp *qp;
	struct exposed *exposed;
	struct private *private;
	struct ibv_mr *exposed_mr, *private_mr;
	bool has_failed, is_empty;
	/* The region's pages are no longer at `exposed`, where others are that must stay untouched. */
	bool is_replaced;
	/* Where the program has moved them, if it has. */
	void *moved;
	uint32_t posted, completed, received, additions;
	uint32_t receives_posted, receives_completed;
	/* The calm in which a message that succeeded was posted, and in which any such request was. */
	uint32_t calm, calm_of_any;
	struct request {
		enum ibv_wr_opcode opcode;
		struct payload payload;
		uint32_t calm;
	} requests[WINDOW];
	/* What the partner's scratch slots hold. */
	struct payload written[WINDOW];
} ends[MOST_WORKERS];

static struct seat *seat;
static uint32_t life;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct ibv_ah_attr route;
static struct ibv_mr *stock_mr;
static uint8_t (*stock)[ROOM];
static bool is_posted[STOCK], is_auditing;

static struct end datagrams, auditors[2];
static struct ibv_ah *ah;
static uint8_t *datagram;

/* The id of a request says which queue it is from. */
enum { SENT = 1 << 30, OWN_RECEIVE = 1 << 29, NUMBER = OWN_RECEIVE - 1 };

static struct card *card(uint32_t serial)
{
	return &board->cards[serial % CARDS];
}

static void tally(enum tally tally, uint64_t amount)
{
	atomic_fetch_add_explicit(&board->tallies[tally], amount, memory_order_relaxed);
}

/* Any process can work out message `number` of a card. The lengths straddle those at which the way changes. */
static struct payload payload_of(uint32_t serial, uint32_t number)
{
	static const uint32_t scales[] = { 1, 17, 17, 65, 300, 2000, 9000, 20000 };
	uint64_t bits = mix((uint64_t)serial << 32 | number);
	uint32_t scale = bits % 512 ? scales[bits % COUNT(scales)] : 2 * ROOM;
	uint32_t length = (bits >> 9) % scale;
	return (struct payload){ bits >> 32, length < ROOM ? length : ROOM };
}

/* Moving the pages of such large regions takes long, so few lives do it. */
static bool maps_memory(void)
{
	return life > 1 && mix(life * MOST_WORKERS + side) % 12 == 0;
}

static bool polls(void)
{
	return side % 3 == 0;
}

/* Memory that must be left alone */

static struct grave {
	void *start;
	size_t size;
} graves[16];

static void *fresh(size_t size)
{
	void *start = pages(size);
	madvise(start, size, MADV_NOHUGEPAGE);
	return start;
}

/* Drops the pages, so that any later access, even a read, shows as a page that is back. The library must
 * not hear of it, or a region would keep the old pages and hide the access. */
static void empty(void *start, size_t size)
{
	OK(syscall(SYS_madvise, start, size, MADV_DONTNEED));
}

static void check_empty(void *start, size_t size)
{
	static unsigned char is_present[sizeof(struct private) / 4096 + 1];
	size_t page = getpagesize();

	OK(mincore(start, size, is_present));
	for (size_t at = 0; at * page < size; at++)
		if (is_present[at] & 1)
			fail("byte %zu of %zu was touched, though no request may reach it", at * page, size);
}

/* Takes memory that has been emptied, and checks what was buried longest ago. */
static void bury(void *start, size_t size)
{
	static unsigned next;
	struct grave *grave = &graves[next++ % COUNT(graves)];

	if (grave->start) {
		check_empty(grave->start, grave->size);
		OK(munmap(grave->start, grave->size));
	}
	*grave = (struct grave){ start, size };
}

/* Queues */

static void restock(int slot)
{
	struct ibv_sge sge = { (uintptr_t)stock[slot], ROOM, stock_mr->lkey };
	struct ibv_recv_wr *bad, wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 };

	OK(ibv_post_srq_recv(srq, &wr, &bad));
	is_posted[slot] = true;
}

/* It is in two pieces, to take the other way through the responder. */
static void post_own_receive(struct end *e)
{
	uint32_t number = e->receives_posted++, cut = 1 + roll(100), key = e->private_mr->lkey;
	uintptr_t start = (uintptr_t)e->private->received[number % RECEIVES];
	struct ibv_sge sges[] = { { start, cut, key }, { start + cut, ROOM - cut, key } };
	struct ibv_recv_wr *bad, wr = { .wr_id = OWN_RECEIVE | (number & NUMBER), .sg_list = sges, .num_sge = 2 };

	OK(ibv_post_recv(e->qp, &wr, &bad));
}

static struct ibv_qp *new_qp(enum ibv_qp_type type, bool shares)
{
	struct ibv_qp_init_attr init = {
		.qp_type = type, .send_cq = cq, .recv_cq = cq, .srq = shares ? srq : NULL, .sq_sig_all = 1,
		.cap = { WINDOW, RECEIVES, 1, 2 },
	};
	struct ibv_qp *qp = MADE(ibv_create_qp(pd, &init));
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY,
		.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
	};
	int mask = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
	OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | mask));
	return qp;
}

/* A new process may get a dead one's QP numbers, and on the wire only the PSN tells its packets from those
 * that are still sent to the dead one. So connections begin far apart, and some just before the wrap. */
static uint32_t first_psn(uint32_t serial)
{
	return ((serial << 14) - 16) & 0xffffff;
}

/* It waits for ever for an answer, since its peer may be stopped. */
static void bring_up(struct end *e, uint32_t peer, int rnr_retry)
{
	struct ibv_qp *qp = e->qp;
	bool rc = qp->qp_type == IBV_QPT_RC;
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR, .ah_attr = route, .path_mtu = IBV_MTU_4096, .dest_qp_num = peer,
		.rq_psn = first_psn(e->partner), .sq_psn = first_psn(e->serial),
		.max_dest_rd_atomic = WINDOW, .max_rd_atomic = WINDOW,
		.min_rnr_timer = 10, .rnr_retry = rnr_retry, .retry_cnt = 7,
	};
	int receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			IBV_QP_MIN_RNR_TIMER;
	int sending = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

	OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | (rc ? receiving : 0)));
	attr.qp_state = IBV_QPS_RTS;
	OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | (rc ? sending : 0)));
}

static struct end *end_of(uint32_t qpn)
{
	struct end *others[] = { &datagrams, &auditors[0], &auditors[1] };

	for (int i = 0; i < board->workers + COUNT(others); i++) {
		struct end *e = i < board->workers ? &ends[i] : others[i - board->workers];
		if (e->qp && e->qp->qp_num == qpn)
			return e;
	}
	fail("a completion is for QP %#x, which does not exist", qpn);
}

/* Completions */

static bool is_doomed(uint32_t serial)
{
	struct card *c = card(serial);
	return c->is_closing || c->life != board->seats[c->worker].life;
}

static void check_failure(struct end *e, struct ibv_wc wc)
{
	if (e->serial && !is_doomed(e->serial) && !(e->partner && is_doomed(e->partner)))
		fail("request %#lx of QP %#x failed with \"%s\", though both ends are sound", wc.wr_id, wc.qp_num,
		     ibv_wc_status_str(wc.status));
	CHECK(e->serial || is_auditing);
	/* A partner that dies falls silent. Only one that deregisters refuses a request. */
	bool is_refused = wc.status == IBV_WC_REM_ACCESS_ERR && e->partner && card(e->partner)->is_closing;
	is_refused |= wc.status == IBV_WC_LOC_ACCESS_ERR && e->serial && card(e->serial)->is_closing;
	if (wc.status != IBV_WC_WR_FLUSH_ERR && !is_refused && (e->serial || wc.status != IBV_WC_RNR_RETRY_EXC_ERR))
		fail("request %#lx of QP %#x failed with \"%s\"", wc.wr_id, wc.qp_num, ibv_wc_status_str(wc.status));
	e->has_failed = true;
}

static bool takes_receive(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static void check_sent(struct end *e, struct ibv_wc wc)
{
	CHECK(e->completed != e->posted);
	EQUAL(wc.wr_id, SENT | (e->completed & NUMBER));
	int slot = e->completed++ % WINDOW;
	struct request *r = &e->requests[slot];

	if (wc.status)
		return check_failure(e, wc);
	if (!e->serial)
		return;
	if (r->opcode == IBV_WR_RDMA_READ)
		holds(e->private->sent[slot], r->payload.length, r->payload.seed);
	if (r->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		EQUAL(*(uint64_t *)e->private->sent[slot], e->additions++);
	if (takes_receive(r->opcode)) {
		card(e->serial)->acknowledged++;
		e->calm = r->calm;
	}
	e->calm_of_any = r->calm;
	seat->successes++;
	tally(OPERATIONS, 1);
	tally(BYTES, r->payload.length);
	tally(ON_WIRE, is_wired(side) || is_wired(e - ends));
}

static void check_received(struct end *e, struct ibv_wc wc, uint8_t *bytes)
{
	if (wc.status)
		return check_failure(e, wc);
	if (e == &datagrams)
		return holds(bytes + GRH, wc.byte_len - GRH, wc.imm_data);
	EQUAL(wc.imm_data, e->received++);
	if (!e->serial)
		return;
	struct payload payload = payload_of(e->partner, wc.imm_data);
	CHECK(e->received <= card(e->partner)->posted);
	EQUAL(wc.byte_len, payload.length);
	if (wc.opcode == IBV_WC_RECV)
		holds(bytes, payload.length, payload.seed);
}

static void take(struct ibv_wc wc)
{
	struct end *e = end_of(wc.qp_num);

	if (wc.wr_id & SENT) {
		check_sent(e, wc);
	} else if (wc.wr_id & OWN_RECEIVE) {
		EQUAL(wc.wr_id, OWN_RECEIVE | (e->receives_completed & NUMBER));
		check_received(e, wc, e->private->received[e->receives_completed++ % RECEIVES]);
		if (!e->has_failed)
			post_own_receive(e);
	} else {
		CHECK(wc.wr_id < STOCK && is_posted[wc.wr_id]);
		is_posted[wc.wr_id] = false;
		check_received(e, wc, stock[wc.wr_id]);
		if (e != &auditors[1])
			restock(wc.wr_id);
	}
}

static void drain(void)
{
	struct ibv_wc wcs[8];

	for (int count; (count = ibv_poll_cq(cq, 1 + roll(COUNT(wcs)), wcs));) {
		CHECK(count > 0);
		for (int i = 0; i < count; i++)
			take(wcs[i]);
	}
}

/* Sleeps until there is an event, or for a moment. Always true, for use in a condition. */
static bool serve(void)
{
	struct pollfd fds[] = { { channel->fd, POLLIN, 0 }, { context->async_fd, POLLIN, 0 } };
	struct ibv_async_event event;

	CHECK(TEMP_FAILURE_RETRY(poll(fds, COUNT(fds), 1)) >= 0);
	if (polls())
		drain();
	if (fds[0].revents && !ibv_get_cq_event(channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 })) {
		ibv_ack_cq_events(cq, 1);
		OK(ibv_req_notify_cq(cq, 0));
		drain();
	}
	while (fds[1].revents && !ibv_get_async_event(context, &event)) {
		if (event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
			end_of(event.element.qp->qp_num)->is_empty = true;
		else if (event.event_type == IBV_EVENT_QP_ACCESS_ERR)
			CHECK(!end_of(event.element.qp->qp_num)->exposed_mr);
		else
			EQUAL(event.event_type, IBV_EVENT_COMM_EST);
		ibv_ack_async_event(&event);
	}
	return true;
}

/* Requests */

static void post(struct end *e, struct ibv_send_wr wr, struct ibv_sge sge)
{
	struct ibv_send_wr *bad;

	wr.wr_id = SENT | (e->posted++ & NUMBER);
	wr.sg_list = &sge;
	wr.num_sge = !!sge.length;
	OK(ibv_post_send(e->qp, &wr, &bad));
}

/* A stopped worker posts no receives, so it is sent no more messages. */
static enum ibv_wr_opcode choose_opcode(int other)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_RDMA_WRITE,    IBV_WR_RDMA_READ,     IBV_WR_RDMA_READ,     IBV_WR_ATOMIC_FETCH_AND_ADD,
		IBV_WR_SEND_WITH_IMM, IBV_WR_SEND_WITH_IMM, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM,
	};
	return opcodes[roll(board->seats[other].freeze ? 4 : COUNT(opcodes))];
}

static void post_request(struct end *e, enum ibv_wr_opcode opcode)
{
	int slot = e->posted % WINDOW;
	struct card *theirs = card(e->partner);
	struct exposed *remote = (struct exposed *)theirs->addr;
	struct ibv_send_wr wr = { .opcode = opcode, .wr.rdma = { (uintptr_t)remote->scratch[slot], theirs->rkey } };
	struct payload payload = payload_of(~e->serial, e->posted);
	uint8_t *bytes = e->private->sent[slot];

	if (takes_receive(wr.opcode))
		payload = payload_of(e->serial, wr.imm_data = card(e->serial)->posted++);
	if (wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic = (typeof(wr.wr.atomic)){ (uintptr_t)&remote->counter, 1, 0, theirs->rkey };
		payload.length = 8;
	} else if (wr.opcode != IBV_WR_RDMA_READ) {
		fill(bytes, payload.length, payload.seed);
		if (wr.opcode != IBV_WR_SEND_WITH_IMM)
			e->written[slot] = payload;
	} else {
		if (e->written[slot].length && roll(4)) {
			payload = e->written[slot];
		} else {
			payload = (struct payload){ e->partner, payload.length % CONSTANT };
			wr.wr.rdma.remote_addr = (uintptr_t)remote->constant;
		}
		memset(bytes, 0, payload.length);
	}
	e->requests[slot] = (struct request){ wr.opcode, payload, board->calm };
	post(e, wr, (struct ibv_sge){ (uintptr_t)bytes, payload.length, e->private_mr->lkey });
}

static void post_datagram(uint32_t qpn)
{
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = roll(~0u), .wr.ud = { ah, qpn, QKEY } };
	uint32_t length = roll(1024);

	fill(datagram, length, wr.imm_data);
	post(&datagrams, wr, (struct ibv_sge){ (uintptr_t)datagram, length, stock_mr->lkey });
}

/* Connections */

static void open_end(struct end *e)
{
	int remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

	*e = (struct end){
		.serial = ++board->last_serial, .qp = new_qp(IBV_QPT_RC, roll(3)),
		.exposed = fresh(sizeof *e->exposed), .private = fresh(sizeof *e->private),
	};
	fill(e->exposed->constant, CONSTANT, e->serial);
	e->exposed_mr = MADE(ibv_reg_mr(pd, e->exposed, sizeof *e->exposed, IBV_ACCESS_LOCAL_WRITE | remote));
	e->private_mr = MADE(ibv_reg_mr(pd, e->private, sizeof *e->private, IBV_ACCESS_LOCAL_WRITE));
	for (int i = 0; i < RECEIVES && !e->qp->srq; i++)
		post_own_receive(e);
	*card(e->serial) = (struct card){
		.worker = side, .life = life, .qpn = e->qp->qp_num, .rkey = e->exposed_mr->rkey, .addr = (uintptr_t)e->exposed,
	};
	seat->cards[e - ends] = e->serial;
}

/* Fails the QP, and takes the completion of everything that was posted. */
static void flush(struct end *e)
{
	OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	e->has_failed = true;
	UNTIL(serve() && e->completed == e->posted && e->receives_completed == e->receives_posted &&
	      (e->is_empty || !e->qp->srq));
	drain();
}

static void deregister(struct end *e)
{
	card(e->serial)->is_closing = true;
	OK(ibv_dereg_mr(e->exposed_mr));
	e->exposed_mr = NULL;
	if (!e->is_replaced)
		empty(e->exposed, sizeof *e->exposed);
}

/* Destroying a QP discards its completions, and with them any receives of the SRQ. So that is never abrupt. */
static void close_end(struct end *e)
{
	card(e->serial)->is_closing = true;
	if (e->qp->srq || roll(2)) {
		flush(e);
		CHECK(!e->partner || e->received >= card(e->partner)->acknowledged);
	}
	OK(ibv_destroy_qp(e->qp));
	empty(e->private, sizeof *e->private);
	if (e->exposed_mr) {
		if (!e->is_replaced)
			empty(e->exposed, sizeof *e->exposed);
		OK(ibv_dereg_mr(e->exposed_mr));
	}
	if (e->is_replaced)
		check_empty(e->exposed, sizeof *e->exposed);
	if (e->moved)
		OK(munmap(e->moved, sizeof *e->exposed));
	OK(ibv_dereg_mr(e->private_mr));
	/* Pages that were shared have only now come back. */
	if (maps_memory()) {
		empty(e->exposed, sizeof *e->exposed);
		empty(e->private, sizeof *e->private);
	}
	bury(e->exposed, sizeof *e->exposed);
	bury(e->private, sizeof *e->private);
	*e = (struct end){ 0 };
}

/* Takes the connection to a worker one step further. Says whether requests can go. */
static bool tend(int other)
{
	struct end *e = &ends[other];
	uint32_t theirs = board->seats[other].cards[side];

	/* A worker that is to die is served until it has. */
	if (e->qp && (e->has_failed || (e->partner && e->partner != theirs) || (!e->exposed_mr && !roll(8))))
		close_end(e);
	if (!e->qp)
		open_end(e);
	if (!e->partner && theirs && card(theirs)->partner == (side < other ? 0 : e->serial)) {
		e->partner = theirs;
		bring_up(e, card(theirs)->qpn, 7);
		card(e->serial)->partner = theirs;
		tally(CONNECTIONS, 1);
	}
	return e->partner && card(e->partner)->partner == e->serial;
}

/* Mischief */

/* The child may outlive its parent. It uses what it has inherited, or opens the device anew. */
static void fork_child(void)
{
	pid_t child = fork();

	CHECK(child >= 0);
	tally(FORKS, !!child);
	if (child)
		return;
	if (roll(2)) {
		ibv_destroy_qp(datagrams.qp);
		ibv_dereg_mr(stock_mr);
		ibv_close_device(context);
	} else {
		OK(ibv_close_device(MADE(ibv_open_device(MADE(ibv_get_device_list(NULL))[0]))));
	}
	usleep(roll(20000));
	exit(0);
}

/* The region keeps its pages, so the partner goes on reading what it wrote, and counting where it was. */
static void replace_pages(struct end *e)
{
	enum { MAP_OVER, UNMAP, MOVE, DISCARD, WAYS };
	int way = roll(maps_memory() ? MOVE : WAYS), flags = MAP_PRIVATE | MAP_ANONYMOUS;
	size_t size = sizeof *e->exposed;

	e->is_replaced = true;
	if (way == DISCARD) {
		OK(madvise(e->exposed, size, MADV_DONTNEED));
		return;
	}
	if (way == UNMAP)
		OK(munmap(e->exposed, size));
	if (way == MOVE) {
		e->moved = pages(size);
		CHECK(mremap(e->exposed, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, e->moved) == e->moved);
	}
	/* The address is only a hint where another thread may have taken it meanwhile. */
	flags |= way == MAP_OVER ? MAP_FIXED : 0;
	e->exposed = mmap(e->exposed, size, PROT_READ | PROT_WRITE, flags, -1, 0);
	CHECK(e->exposed != MAP_FAILED);
	madvise(e->exposed, size, MADV_NOHUGEPAGE);
}

/* The worker itself never touches what it exposes, and only reads what it receives. */
static void protect_pages(struct end *e)
{
	int choice = roll(4);

	if (choice == 0)
		OK(mprotect(stock, STOCK * ROOM, roll(4) ? PROT_READ | PROT_WRITE : PROT_READ));
	else if (choice == 1)
		OK(mprotect(e->private->received, sizeof e->private->received, PROT_READ));
	else
		OK(mprotect(e->moved ?: e->exposed, sizeof *e->exposed, roll(2) ? PROT_READ : PROT_NONE));
}

static int cq_size(void)
{
	return (board->workers + 3) * (WINDOW + RECEIVES) + STOCK + roll(200);
}

static void do_mischief(void)
{
	struct end *e = &ends[roll(board->workers)];
	int choice = roll(100);
	bool is_in_flight = e->partner && e->exposed_mr;

	if (choice == 0) {
		fork_child();
	} else if (choice == 1) {
		OK(ibv_resize_cq(cq, cq_size()));
		tally(RESIZES, 1);
	} else if (choice == 2) {
		OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = STOCK + roll(100) }, IBV_SRQ_MAX_WR));
		tally(RESIZES, 1);
	} else if (choice < 6 && is_in_flight) {
		close_end(e);
		tally(DESTRUCTIONS, 1);
	} else if (choice < 9 && is_in_flight) {
		deregister(e);
		tally(DEREGISTRATIONS, 1);
	} else if (choice < 12 && is_in_flight && !e->is_replaced) {
		replace_pages(e);
		tally(UNMAPPINGS, 1);
	} else if (choice < 15 && is_in_flight) {
		protect_pages(e);
		tally(PROTECTIONS, 1);
	}
}

static void signal_soon(int signal)
{
	static timer_t timers[2];
	static bool exists[2];
	int which = signal == SIGKILL;

	if (!exists[which])
		OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_signo = signal }, &timers[which]));
	exists[which] = true;
	OK(timer_settime(timers[which], 0, &(struct itimerspec){ .it_value.tv_nsec = 1000 + roll(1000 << roll(10)) }, NULL));
}

static void obey(void)
{
	enum order order = seat->order;

	if ((order == DIE || order == STOP) && atomic_compare_exchange_strong(&seat->order, &order, NO_ORDER))
		signal_soon(order == DIE ? SIGKILL : SIGSTOP);
}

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
	for (int i = 0; i < COUNT(graves); i++)
		bury(NULL, 0);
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
