/* A request that has completed has landed: once, in order, and whatever its target is doing. */
#include "../harness/streams.h"

#define SHM .shared_memory = true

static __thread bool is_warm;

/* A case that runs on new connections, and again on ones that have been busy with a target that polls. */
#define COLD_AND_WARM(title, ...) \
	static void title##_once(void); \
	PAIR(title, __VA_ARGS__) \
	{ \
		for (int pass = 0; pass < 2; pass++) { \
			note((is_warm = pass) ? "warm" : "cold"); \
			title##_once(); \
			meet(); \
		} \
	} \
	static void title##_once(void)

static struct end *warmed(struct end *e, unsigned count)
{
	if (is_warm)
		warm_up(e, count);
	return e;
}

#define READY(...) warmed(CONNECTED(__VA_ARGS__), WARM)

/* Follows the responder's receives. From here on it does not poll, unless the case does. */
static void start(struct end *e)
{
	if (is_warm)
		meet_polling(e->cq);
	else
		meet();
}

static const uint32_t lengths[] = { 1, 8, 33, 65, 1000, 8 * KiB + 1, 128 * KiB, 128 * KiB + 1 };
enum { ROOM = 256 * KiB };

/* Landed before completed */

static void is_there_at_completion(struct end *e, enum ibv_wr_opcode opcode)
{
	for (int i = 0; i < COUNT(lengths); i++) {
		if (requester)
			fill(e->buf, lengths[i], i);
		warmed(e, WARM_AGAIN);
		if (responder && opcode != IBV_WR_RDMA_WRITE)
			receive(e, i, 0, lengths[i]);
		start(e);
		if (requester)
			DO(e, opcode, .length = lengths[i], .flags = lengths[i] == 33 ? IBV_SEND_INLINE : 0);
		meet();
		holds(e->buf, lengths[i], i);
		/* The poll must not store them a second time. */
		memset(e->buf, 0, lengths[i]);
		if (responder && opcode != IBV_WR_RDMA_WRITE)
			EQUAL(succeeds(e->cq, i).byte_len, lengths[i]);
		start(e);
		untouched(e->buf, lengths[i]);
	}
}

COLD_AND_WARM(a_completed_send_is_in_its_buffer)
{
	is_there_at_completion(READY(.size = ROOM), IBV_WR_SEND);
	is_there_at_completion(READY(.size = ROOM, .srq = new_srq(64)), IBV_WR_SEND_WITH_IMM);
}

COLD_AND_WARM(a_completed_write_is_in_its_buffer)
{
	struct end *e = READY(.size = ROOM);

	is_there_at_completion(e, IBV_WR_RDMA_WRITE);
	is_there_at_completion(e, IBV_WR_RDMA_WRITE_WITH_IMM);
}

/* A first request, a second over the same bytes, an atomic and a read are all in flight together. */
COLD_AND_WARM(requests_take_effect_in_order)
{
	static const uint32_t sizes[] = { 16, 9000, 130 * KiB };
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE };
	enum { SECOND = ROOM, SINK = 2 * ROOM };
	struct end *e = READY(.size = 3 * ROOM);
	uint8_t *expected = pages(ROOM);

	for (int i = 0; i < 4 * COUNT(sizes) * COUNT(sizes); i++) {
		struct op ops[] = {
			OP(opcodes[i % 2], .length = sizes[i / 4 % COUNT(sizes)], .unsignaled = true),
			OP(opcodes[i / 2 % 2], .length = sizes[i / 4 / COUNT(sizes)], .local = SECOND, .unsignaled = true),
		};
		uint32_t longer = ops[0].length > ops[1].length ? ops[0].length : ops[1].length;

		for (int k = 0; k < 2; k++) {
			fill(expected, ops[k].length, 2 * i + k);
			if (requester)
				memcpy(e->buf + ops[k].local, expected, ops[k].length);
		}
		*(uint64_t *)expected += 5;
		warmed(e, WARM_AGAIN);
		for (int k = 0; k < 2; k++)
			if (responder && ops[k].opcode == IBV_WR_SEND)
				receive(e, k, 0, ROOM);
		start(e);
		if (requester) {
			OK(try_post(e, ops[0]) | try_post(e, ops[1]));
			POST(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .local = SINK - 8, .compare_add = 5, .unsignaled = true);
			DO(e, IBV_WR_RDMA_READ, .length = longer, .local = SINK);
		}
		meet();
		for (int k = 0; k < 2; k++)
			if (responder && ops[k].opcode == IBV_WR_SEND)
				succeeds(e->cq, k);
		CHECK(!memcmp(e->buf + (responder ? 0 : SINK), expected, longer));
	}
}

enum { BURST = 3, SLOT = 10000 };

/* Posts unsignaled requests to a target that has just stopped polling, and does `then`. The target
 * watches its memory. */
static void arrives_unaided(struct end *e, enum ibv_wr_opcode opcode, uint32_t length, void (*then)(void))
{
	for (int i = 0; i < BURST; i++) {
		if (requester)
			fill(e->buf + i * SLOT, length, i);
		else if (opcode == IBV_WR_SEND)
			receive(e, i, i * SLOT, SLOT);
	}
	start(e);
	for (int i = 0; requester && i < BURST; i++)
		POST(e, opcode, .length = length, .local = i * SLOT, .remote = i * SLOT, .unsignaled = true);
	if (requester)
		return then();
	for (int i = 0; i < BURST; i++)
		UNTIL(!memchr(e->buf + i * SLOT, 0, length));
	for (int i = 0; i < BURST; i++) {
		holds(e->buf + i * SLOT, length, i);
		if (opcode == IBV_WR_SEND)
			succeeds(e->cq, i);
	}
	memset(e->buf, 0, BURST * SLOT);
}

static const struct op unaided[] = {
	{ IBV_WR_SEND, .length = 8 }, { IBV_WR_RDMA_WRITE, .length = 8 },
	{ IBV_WR_SEND, .length = SLOT }, { IBV_WR_RDMA_WRITE, .length = SLOT },
};

static void do_nothing(void)
{
}

COLD_AND_WARM(unsignaled_requests_reach_a_target_that_never_polls)
{
	for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UC; type++) {
		struct end *e = READY(.type = type);

		for (int i = 0; i < COUNT(unaided); i++) {
			arrives_unaided(warmed(e, WARM_AGAIN), unaided[i].opcode, unaided[i].length, do_nothing);
			meet();
		}
	}
}

static void stop_now(void)
{
	raise(SIGSTOP);
}

static void exit_now(void)
{
	_exit(0);
}

/* The requester's part is played by a worker, which `then` stops or ends. */
static void arrives_without_the_sender(void (*then)(void))
{
	for (int i = 0; i < COUNT(unaided); i++) {
		pid_t worker = requester ? fork_worker() : 0;
		int status;

		if (!worker) {
			if (requester)
				open_device();
			struct end *e = CONNECTED();
			peers_can_talk(e);
			memset(e->buf, 0, SLOT);
			arrives_unaided(warmed(e, WARM), unaided[i].opcode, unaided[i].length, then);
		} else {
			EQUAL(waitpid(worker, &status, WUNTRACED), worker);
			CHECK(then == stop_now ? WIFSTOPPED(status) : !status);
		}
		meet();
		if (worker && then == stop_now)
			CHECK(!kill(worker, SIGKILL) && waitpid(worker, NULL, 0) == worker);
	}
}

COLD_AND_WARM(what_was_posted_arrives_though_the_sender_is_stopped, SHM, .processes = true)
{
	arrives_without_the_sender(stop_now);
}

COLD_AND_WARM(what_was_posted_arrives_though_the_sender_has_exited, SHM, .processes = true)
{
	arrives_without_the_sender(exit_now);
}

/* Nothing acknowledged is lost */

enum { STREAM = 200, MESSAGE = 100 };

/* Posts a stream until it ends or the responder speaks, and gives the number of its successes. */
static int stream_sends(struct end *e)
{
	int posted = 0, completed = 0, successes = 0;
	struct ibv_wc wc;

	for (bool has_given_up = false; completed < STREAM; completed++) {
		for (; posted < STREAM && posted < completed + 16; posted++)
			POST(e, IBV_WR_SEND, .id = posted, .local = posted * MESSAGE, .length = MESSAGE);
		while (!ibv_poll_cq(e->cq, 1, &wc))
			if (!has_given_up && (has_given_up = peer_has_spoken()))
				move(e, IBV_QPS_ERR);
		EQUAL(wc.wr_id, completed);
		if (wc.status == IBV_WC_SUCCESS)
			EQUAL(successes++, completed);
	}
	return successes;
}

/* The responder takes its memory away in mid-stream, or with the whole stream unpolled. */
static void loses_nothing(void (*revoke)(struct end *), bool keeps_completions)
{
	static const int polls[] = { 0, 1, 40, 100 };
	uint8_t *then = pages(STREAM * MESSAGE);

	for (int round = 0; round < COUNT(polls); round++) {
		struct end *e = READY(.depth = STREAM);

		for (int i = 0; i < STREAM; i++) {
			if (requester)
				fill(e->buf + i * MESSAGE, MESSAGE, i);
			else
				receive(e, i, i * MESSAGE, MESSAGE);
		}
		start(e);
		if (requester) {
			tell(stream_sends(e));
			hear();
			continue;
		}
		for (int i = 0; i < polls[round]; i++)
			succeeds(e->cq, i);
		if (!polls[round])
			UNTIL(peer_has_spoken());
		revoke(e);
		memcpy(then, e->buf, STREAM * MESSAGE);
		tell(0);
		int acknowledged = hear();
		CHECK(polls[round] || acknowledged == STREAM);
		for (int i = 0; i < acknowledged; i++) {
			holds(then + i * MESSAGE, MESSAGE, i);
			if (keeps_completions && i >= polls[round])
				succeeds(e->cq, i);
		}
		CHECK(!memcmp(then, e->buf, STREAM * MESSAGE));
	}
}

static void deregister(struct end *e)
{
	OK(ibv_dereg_mr(e->mr));
}

static void fail_the_qp(struct end *e)
{
	move(e, IBV_QPS_ERR);
}

static void destroy(struct end *e)
{
	OK(ibv_destroy_qp(e->qp));
}

COLD_AND_WARM(deregistration_loses_no_acknowledged_send)
{
	loses_nothing(deregister, true);
}

COLD_AND_WARM(a_move_to_err_loses_no_acknowledged_send)
{
	loses_nothing(fail_the_qp, true);
}

COLD_AND_WARM(destroying_the_qp_loses_no_acknowledged_bytes)
{
	loses_nothing(destroy, false);
}

/* Completions */

static struct ibv_wc spin_until_success(struct ibv_cq *cq, uint64_t id)
{
	struct ibv_wc wc;

	SPIN_UNTIL(ibv_poll_cq(cq, 1, &wc));
	EQUAL(wc.status, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, id);
	return wc;
}

/* An adapter acknowledges a message before the program can answer it, and programs count on that. */
PAIR(a_sends_completion_comes_before_that_of_the_reply, SHM)
{
	enum { SENT, RECEIVED };
	struct end *e = CONNECTED();

	receive(e, RECEIVED, 0, 8);
	receive(e, RECEIVED, 0, 8);
	meet();
	if (responder) {
		while (spin_until_success(e->cq, RECEIVED).byte_len) {
			receive(e, RECEIVED, 0, 8);
			POST(e, IBV_WR_SEND, .id = SENT, .length = 8, .local = 8);
			spin_until_success(e->cq, SENT);
		}
		return;
	}
	FOR_ROUNDS(round, 100, 5000) {
		POST(e, IBV_WR_SEND, .id = SENT, .length = 8, .local = 8);
		/* Now and then both completions are there before the poll. */
		if (round % 64 == 63)
			usleep(100);
		spin_until_success(e->cq, SENT);
		spin_until_success(e->cq, RECEIVED);
		receive(e, RECEIVED, 0, 8);
	}
	DO(e, IBV_WR_SEND);
}

COLD_AND_WARM(a_sender_that_sleeps_is_woken)
{
	struct end *e = READY(.cq = new_cq_with_channel(256));

	for (int round = 0; round < 16; round++) {
		bool arms_first = round & 1, target_polls = round & 2, is_send = round & 4;
		struct ibv_wc wc;

		warmed(e, WARM_AGAIN);
		if (responder)
			receive(e, round, 0, 8);
		start(e);
		if (responder && target_polls)
			spin_until_success(e->cq, round);
		if (requester) {
			if (arms_first)
				OK(ibv_req_notify_cq(e->cq, 0));
			POST(e, is_send ? IBV_WR_SEND : IBV_WR_RDMA_WRITE_WITH_IMM, .id = round, .length = 8);
			if (!arms_first)
				OK(ibv_req_notify_cq(e->cq, 0));
			if (arms_first || !ibv_poll_cq(e->cq, 1, &wc)) {
				CHECK(takes_event(e->cq, PATIENCE * 1000));
				/* The event may be one that an earlier round has left. */
				while (OK(ibv_req_notify_cq(e->cq, 0)), !ibv_poll_cq(e->cq, 1, &wc))
					CHECK(takes_event(e->cq, PATIENCE * 1000));
			}
			CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == (uint64_t)round);
		}
		meet();
		if (responder && !target_polls)
			succeeds(e->cq, round);
	}
}

COLD_AND_WARM(a_target_that_goes_to_sleep_is_woken)
{
	for (int round = 0; round < 8; round++) {
		bool is_solicited = round & 1, arms_first = round & 2;
		struct end *e = warmed(CONNECTED(.cq = new_cq_with_channel(256)), WARM / 4);
		struct ibv_wc wc;

		if (responder)
			receive(e, 1, 0, 8);
		if (responder && arms_first)
			OK(ibv_req_notify_cq(e->cq, is_solicited));
		start(e);
		if (requester) {
			POST(e, round & 4 ? IBV_WR_SEND : IBV_WR_RDMA_WRITE_WITH_IMM, .length = 8, .unsignaled = true,
			     .flags = is_solicited ? IBV_SEND_SOLICITED : 0);
		} else {
			if (!arms_first)
				OK(ibv_req_notify_cq(e->cq, is_solicited));
			if (arms_first || !ibv_poll_cq(e->cq, 1, &wc)) {
				CHECK(takes_event(e->cq, PATIENCE * 1000));
				EQUAL(ibv_poll_cq(e->cq, 1, &wc), 1);
			}
			CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == 1);
		}
		meet();
	}
}

/* Errors in mid-stream */

enum { GOOD = 20, ALL = 2 * GOOD + 1 };
enum mistake { WRONG_RKEY, OUT_OF_RANGE, WRONG_LKEY, SHORT_RECEIVE, WRONG_RECEIVE_KEY, MISTAKES };

/* Sends and writes take turns, and each has a slot of its own. */
static bool is_send_in_stream(int i, enum mistake mistake)
{
	return i == GOOD ? mistake >= WRONG_LKEY : i % 2;
}

static void request_with_a_mistake(struct end *e, enum mistake mistake)
{
	static const enum ibv_wc_status statuses[] = {
		IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR,
	};

	for (int i = 0; i < ALL; i++)
		fill(e->buf + i * MESSAGE, MESSAGE, i);
	start(e);
	for (int i = 0; i < ALL; i++) {
		struct ibv_sge sge = part(e->mr, i * MESSAGE, MESSAGE);
		struct op op = OP(is_send_in_stream(i, mistake) ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, .id = i, .sges = &sge,
				  .num_sge = 1, .remote = i * MESSAGE, .unsignaled = i >= GOOD);

		if (i == GOOD && mistake == WRONG_RKEY)
			op.rkey = e->peer.rkey ^ 0x55;
		if (i == GOOD && mistake == OUT_OF_RANGE)
			op.remote = e->mr->length - MESSAGE + 1;
		if (i == GOOD && mistake == WRONG_LKEY)
			sge.lkey ^= 0x55;
		OK(try_post(e, op));
	}
	for (int i = 0; i < ALL; i++)
		completes(e->cq, i, i < GOOD ? IBV_WC_SUCCESS : i == GOOD ? statuses[mistake] : IBV_WC_WR_FLUSH_ERR);
	EQUAL(state_of(e), IBV_QPS_ERR);
	meet();
}

static void respond_to_a_mistake(struct end *e, enum mistake mistake, bool polls)
{
	for (int i = 0; i < ALL; i++) {
		struct ibv_sge sge = part(e->mr, i * MESSAGE, MESSAGE - (i == GOOD && mistake == SHORT_RECEIVE));

		if (i == GOOD && mistake == WRONG_RECEIVE_KEY)
			sge.lkey ^= 0x55;
		if (is_send_in_stream(i, mistake))
			OK(try_receive(e, i, &sge, 1));
	}
	start(e);
	if (!polls)
		meet();
	for (int i = 1; i < GOOD; i += 2)
		spin_until_success(e->cq, i);
	if (mistake >= SHORT_RECEIVE)
		completes(e->cq, GOOD, mistake == SHORT_RECEIVE ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR);
	for (int i = GOOD + 1; i < ALL && mistake != WRONG_LKEY; i += 2)
		completes(e->cq, i, IBV_WC_WR_FLUSH_ERR);
	if (polls)
		meet();
	if (mistake < WRONG_LKEY)
		raises(IBV_EVENT_QP_ACCESS_ERR, e->qp);
	EQUAL(state_of(e), mistake == WRONG_LKEY ? IBV_QPS_RTS : IBV_QPS_ERR);
	for (int i = 0; i < GOOD; i++)
		holds(e->buf + i * MESSAGE, MESSAGE, i);
	/* A message may fill a receive that is too short for it. */
	size_t end = GOOD * MESSAGE + (mistake == SHORT_RECEIVE ? MESSAGE - 1 : 0);
	untouched(e->buf + end, e->mr->length - end);
}

COLD_AND_WARM(an_error_in_a_stream_spares_what_came_before_and_stops_what_follows)
{
	for (int round = 0; round < 2 * MISTAKES; round++) {
		struct end *e = READY();

		note("%s, round %d", is_warm ? "warm" : "cold", round);
		if (requester)
			request_with_a_mistake(e, round / 2);
		else
			respond_to_a_mistake(e, round / 2, round % 2);
	}
}

/* Two sends and a write, with a receive only for the first. */
static struct end *run_out_of_receives(int rnr_retry)
{
	struct end *e = END();

	e->attr.rnr_retry = rnr_retry;
	warmed(connect_to_peer(e), WARM);
	if (responder)
		receive(e, 0, 0, MESSAGE);
	start(e);
	for (int i = 0; requester && i < 3; i++) {
		fill(e->buf + i * MESSAGE, MESSAGE, i);
		POST(e, i < 2 ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, .id = i, .length = MESSAGE, .local = i * MESSAGE,
		     .remote = i * MESSAGE);
	}
	spin_until_success(e->cq, 0);
	return e;
}

COLD_AND_WARM(a_send_that_waits_for_a_receive_is_not_overtaken)
{
	struct end *e = run_out_of_receives(7);

	if (requester)
		stays_empty(e->cq);
	meet_polling(e->cq);
	if (responder) {
		untouched(e->buf + MESSAGE, 2 * MESSAGE);
		receive(e, 1, MESSAGE, MESSAGE);
	} else {
		succeeds(e->cq, 1);
		succeeds(e->cq, 2);
	}
	meet();
	for (int i = 0; i < 3; i++)
		holds(e->buf + i * MESSAGE, MESSAGE, i);
}

COLD_AND_WARM(a_send_that_has_run_out_of_rnr_retries_never_lands)
{
	for (int retries = 0; retries <= 2; retries += 2) {
		struct end *e = run_out_of_receives(retries);

		if (requester) {
			completes(e->cq, 1, IBV_WC_RNR_RETRY_EXC_ERR);
			completes(e->cq, 2, IBV_WC_WR_FLUSH_ERR);
		}
		meet_polling(e->cq);
		if (responder) {
			receive(e, 1, MESSAGE, MESSAGE);
			stays_empty(e->cq);
			untouched(e->buf + MESSAGE, 2 * MESSAGE);
		}
	}
}

/* Flags */

struct board {
	/* The number of the last flood that has ended. */
	atomic_uint floods;
	atomic_ulong additions[2];
};

/* Write `number` has that number in each word. */
static uint64_t write_numbers(struct end *e, uint32_t length, uint32_t remote, uint64_t number)
{
	enum { WINDOW = 8, STRIDE = 8 * KiB };

	for (int i = 0; i < WINDOW; i++) {
		number++;
		for (uint32_t at = 0; at < length; at += 8)
			*(uint64_t *)(e->buf + i * STRIDE + at) = number;
		POST(e, IBV_WR_RDMA_WRITE, .length = length, .local = i * STRIDE, .remote = remote, .unsignaled = i < WINDOW - 1);
	}
	spin_until_success(e->cq, 0);
	return number;
}

struct watch {
	uint64_t *words, seen;
	uint32_t count, flood;
};

/* Takes each flag away as it comes, as the reader of a mailbox does. */
static bool watch_flag(struct watch *w)
{
	bool is_over = board->floods == w->flood;

	for (int look = 0; look < 64; look++) {
		uint64_t flag = __atomic_exchange_n(&w->words[w->count - 1], 0, __ATOMIC_SEQ_CST);
		if (!flag)
			continue;
		if (flag <= w->seen)
			fail("flag %lu came after flag %lu", flag, w->seen);
		w->seen = flag;
		for (uint32_t i = w->count - 1; i--;)
			if (__atomic_load_n(&w->words[i], __ATOMIC_RELAXED) < flag)
				fail("flag %lu came before word %u of its %u", flag, i, w->count);
	}
	return is_over;
}

static void *watch_in_a_thread(void *watch)
{
	SPIN_UNTIL(watch_flag(watch));
	return NULL;
}

static void flags_come_once_and_last(bool polls)
{
	/* Each reaches into a second cache line, but for the one word. */
	static const uint32_t sizes[] = { 8, 16, 72, 264, 5000 };
	enum { OFFSET = 56 };
	struct end *e = CONNECTED(.size = ROOM);
	struct ibv_wc wc;

	for (int i = 0; i < COUNT(sizes); i++) {
		struct watch w = { (uint64_t *)(e->buf + OFFSET), .count = sizes[i] / 8, .flood = i + 1 };

		memset(e->buf, 0, ROOM);
		meet();
		if (requester) {
			uint64_t last = 0;
			for (double end = now() + 0.04; !last || now() < end;)
				last = write_numbers(e, sizes[i], OFFSET, last);
			board->floods = w.flood;
			tell(last);
			continue;
		}
		/* The thread that polls may be the one that stores the bytes, so another watches them. */
		pthread_t watcher = start_thread(watch_in_a_thread, &w);
		if (polls)
			SPIN_UNTIL(ibv_poll_cq(e->cq, 1, &wc) || board->floods == w.flood);
		join_thread(watcher);
		EQUAL(w.seen, hear());
	}
}

PAIR(a_flag_lands_once_and_after_its_message)
{
	flags_come_once_and_last(false);
}

PAIR(a_flag_lands_once_and_after_its_message_while_the_target_polls)
{
	flags_come_once_and_last(true);
}

static bool is_uniform(const uint8_t *line)
{
	return !memcmp(line, line + 8, 64 - 8);
}

/* A writer that made two copies of it could be stopped between them. */
PAIR(a_write_within_a_cache_line_is_one_copy, SHM, .processes = true)
{
	struct end *e = END(.size = ROOM);

	/* A part of a page is never mapped by a peer. */
	if (responder)
		e->mr = new_mr(e->buf = pages(4096), 64, FULL_ACCESS);
	connect_to_peer(e);
	if (requester) {
		for (uint64_t last = 0; !board->floods;)
			last = write_numbers(e, 64, 0, last);
		return;
	}
	FOR_ROUNDS(round, 10, 200) {
		uint64_t before = *(volatile uint64_t *)e->buf;
		UNTIL(*(volatile uint64_t *)e->buf != before);
		stop_peer();
		UNTIL(is_uniform(e->buf));
		continue_peer();
	}
	board->floods = 1;
}

/* Atomics */

/* Each side maps the same page at an address of its own, and at another offset of its region. */
static uint64_t *share_a_word(struct end *e)
{
	size_t page = getpagesize();
	int file = responder ? memfd_create("word", MFD_CLOEXEC) : hear_descriptor();

	if (responder) {
		OK(ftruncate(file, 2 * page));
		tell_descriptor(file);
	}
	uint8_t *start = pages(16 * page) + side * 5 * page;
	size_t size = responder ? 2 * page : page;
	CHECK(mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 2 * page - size) == start);
	OK(close(file));
	uint64_t *word = (uint64_t *)(start + size - page + 200);
	tell(new_mr(start, size, FULL_ACCESS)->rkey);
	tell((uintptr_t)word);
	e->peer.rkey = hear();
	e->peer.addr = hear();
	return word;
}

static void add_one(struct end *e)
{
	static __thread uint64_t least;

	POST(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 1);
	spin_until_success(e->cq, 0);
	CHECK(*(uint64_t *)e->buf >= least);
	least = *(uint64_t *)e->buf + 1;
	board->additions[side]++;
}

/* An end whose requests go to this side's own mapping of the word. */
static struct end *loop_back_to(uint64_t *word)
{
	struct end *from = END(), *to = END();

	to->mr = new_mr(to->buf = (uint8_t *)word, 8, FULL_ACCESS);
	join(from, to);
	return from;
}

static void no_addition_is_lost(uint64_t *word)
{
	meet();
	EQUAL(*word, board->additions[0] + board->additions[1]);
}

PAIR(atomics_through_two_regions_of_one_page_add_up)
{
	struct end *e = CONNECTED();
	uint64_t *word = share_a_word(e);
	struct end *own = loop_back_to(word);

	meet();
	FOR_ROUNDS(round, 100, 200000)
		add_one(round % 4 ? e : own);
	no_addition_is_lost(word);
}

/* The stopped side is a target, and may be in the middle of an atomic of its own. */
PAIR(atomics_on_a_shared_page_add_up_while_one_owner_is_stopped, SHM, .processes = true)
{
	struct end *e = CONNECTED();
	uint64_t *word = share_a_word(e);
	struct end *own = loop_back_to(word);

	meet();
	if (requester) {
		for (int round = 0; !board->floods; round++)
			add_one(round % 2 ? e : own);
	} else {
		FOR_ROUNDS(round, 10, 300) {
			uint64_t before = board->additions[1];
			UNTIL(board->additions[1] != before);
			stop_peer();
			add_one(e);
			add_one(own);
			continue_peer();
		}
		board->floods = 1;
	}
	no_addition_is_lost(word);
}

/* The target counts in the word with its own stores, and none of them may be undone. */
PAIR(an_atomic_that_changes_nothing_stores_nothing)
{
	struct end *e = CONNECTED();
	volatile uint64_t *word = (uint64_t *)e->buf;
	uint64_t count = 0;

	if (responder) {
		while (!board->floods) {
			EQUAL(*word, count);
			*word = ++count;
		}
		EQUAL(*word, count);
		return;
	}
	FOR_ROUNDS(round, 30, 100000) {
		struct op ops[] = {
			OP(IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8),
			OP(IBV_WR_ATOMIC_CMP_AND_SWP, .length = 8, .compare_add = -1, .swap = 1),
			OP(IBV_WR_ATOMIC_CMP_AND_SWP, .length = 8, .compare_add = *word, .swap = *word),
		};
		perform(e, IBV_WC_SUCCESS, ops[round % COUNT(ops)]);
	}
	board->floods = 1;
}

/* On-demand regions */

/* The page is protected after the request has worked once. */
static void meets_protection(struct op op, int protection)
{
	bool is_send = op.opcode == IBV_WR_SEND, is_allowed = op.opcode == IBV_WR_RDMA_READ && protection == PROT_READ;
	struct end *e = CONNECTED(.size = ROOM, .access = FULL_ACCESS | IBV_ACCESS_ON_DEMAND);

	if (responder && is_send)
		receive(e, 0, 0, SLOT);
	if (requester)
		perform(e, IBV_WC_SUCCESS, op);
	else if (is_send)
		succeeds(e->cq, 0);
	meet();
	fill(e->buf, SLOT, side);
	warmed(e, WARM / 4);
	if (responder) {
		if (is_send)
			receive(e, 1, 0, SLOT);
		OK(mprotect(e->buf, SLOT, protection));
	}
	start(e);
	if (requester) {
		perform(e, is_allowed ? IBV_WC_SUCCESS : is_send ? IBV_WC_REM_OP_ERR : IBV_WC_REM_ACCESS_ERR, op);
		holds(e->buf, op.length, is_allowed ? 0 : side);
	} else if (is_send) {
		completes(e->cq, 1, IBV_WC_LOC_PROT_ERR);
	}
	meet_polling(e->cq);
	if (responder) {
		OK(mprotect(e->buf, SLOT, PROT_READ));
		holds(e->buf, SLOT, side);
	}
}

COLD_AND_WARM(a_peer_obeys_the_protections_of_an_on_demand_region)
{
	static const struct op ops[] = {
		{ IBV_WR_RDMA_WRITE, .length = 8 }, { IBV_WR_RDMA_WRITE, .length = SLOT },
		{ IBV_WR_SEND, .length = 8 },       { IBV_WR_SEND, .length = SLOT },
		{ IBV_WR_RDMA_READ, .length = 8 },  { IBV_WR_RDMA_READ, .length = SLOT },
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 1 },
	};

	for (int i = 0; i < 2 * COUNT(ops); i++) {
		note("%s, round %d", is_warm ? "warm" : "cold", i);
		meets_protection(ops[i / 2], i % 2 ? PROT_READ : PROT_NONE);
	}
}

/* The answer acknowledges the request, and cannot land itself. Nobody polls when it comes. */
PAIR(a_send_completes_though_its_answer_has_no_receive_yet, SHM)
{
	enum { ROUNDS = 8, EXCHANGES = 1024 };
	struct end *e = CONNECTED();

	if (responder)
		receive(e, 0, 0, 8);
	meet();
	for (int i = 1; i <= ROUNDS * EXCHANGES; i++) {
		bool is_late = i % EXCHANGES == 0;

		if (responder) {
			succeeds(e->cq, 0);
			receive(e, 0, 0, 8);
			DO(e, IBV_WR_SEND, .length = 8, .local = 8);
			continue;
		}
		if (!is_late)
			receive(e, 0, 0, 8);
		POST(e, IBV_WR_SEND, .length = 8, .local = 8);
		if (is_late)
			usleep(5000);
		succeeds(e->cq, 0);
		if (is_late)
			receive(e, 0, 0, 8);
		succeeds(e->cq, 0);
	}
}
