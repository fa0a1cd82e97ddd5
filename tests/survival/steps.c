/* A sender is killed at each step of a send to a shared SRQ and CQ, and so is one that takes its locks
 * over. A step is a store to the responder's arena: the victim write-protects its mapping of that, and
 * lets one instruction through at a time, with the trap flag of x86. */
#include "../conformance/harness/fixture.h"

#include <limits.h>
#include <ucontext.h>

enum { STOCK = 4, SLOT = 132 * KiB, MOST_VICTIMS = 2, STEADY = MOST_VICTIMS, TRAP_FLAG = 0x100, NEVER = INT_MAX };

/* What the responder must know of a round. */
struct round {
	uint32_t victims, length;
	/* A connection's first request takes the general way, and then opens a shortcut. */
	bool is_first;
};

/* The victims. Point 2n is just before store n and point 2n + 1 just after: a system call may follow. */

static struct victim {
	atomic_bool is_ready, may_go;
	int fatal_point, points;
} *victims, *self;

static char *arena;
static size_t arena_size;

/* Finds the start of an arena other than that of inode `known`, and gives its inode. */
static unsigned long find_arena(unsigned long known)
{
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	unsigned long start, end, offset, inode;
	char line[1024];

	do
		CHECK(fgets(line, sizeof line, maps));
	while (sscanf(line, "%lx-%lx rw-s %lx %*s %lu", &start, &end, &offset, &inode) != 4 || offset ||
	       inode == known || !strstr(line, "memfd:softverbs "));
	fclose(maps);
	arena = (char *)start;
	arena_size = end - start;
	return inode;
}

static void pass_point(int signal, siginfo_t *info, void *context)
{
	greg_t *flags = &((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL];
	bool is_before = signal == SIGSEGV;

	CHECK(!is_before || (size_t)((char *)info->si_addr - arena) < arena_size);
	if (self->points++ == self->fatal_point)
		raise(SIGKILL);
	OK(mprotect(arena, arena_size, is_before ? PROT_READ | PROT_WRITE : PROT_READ));
	*flags = is_before ? *flags | TRAP_FLAG : *flags & ~TRAP_FLAG;
}

static _Noreturn void be_a_victim(int number, struct round round)
{
	struct sigaction action = { .sa_sigaction = pass_point, .sa_flags = SA_SIGINFO };

	self = &victims[number];
	open_device();
	unsigned long own = find_arena(0);
	struct end *e = CONNECTED(.size = SLOT);
	/* After this, the responder's arena is mapped. */
	DO(e, IBV_WR_RDMA_WRITE);
	if (round.is_first)
		e = CONNECTED(.size = SLOT);
	fill(e->buf, round.length, number);
	find_arena(own);
	OK(sigaction(SIGSEGV, &action, NULL) | sigaction(SIGTRAP, &action, NULL));
	self->is_ready = true;
	UNTIL(self->may_go);
	OK(mprotect(arena, arena_size, PROT_READ));
	DO(e, IBV_WR_SEND, .length = round.length);
	_exit(0);
}

/* The requester, which runs the victims and has a steady connection of its own */

static struct end *steady;

static void connect_steady(void)
{
	victims = mmap(NULL, MOST_VICTIMS * sizeof *victims, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(victims != MAP_FAILED);
	steady = CONNECTED(.size = SLOT);
	fill(steady->buf, SLOT, STEADY);
}

/* Kills each victim in turn at its point, and says whether the last one died. The responder's own thread
 * repairs all at once, so unless `owner_repairs` it is stopped meanwhile, and a sender must. */
static bool play_round(struct round round, const int *points, bool owner_repairs)
{
	pid_t pids[MOST_VICTIMS];
	uint64_t successes = 0;
	int status;

	tell_bytes(&round, sizeof round);
	for (uint32_t i = 0; i < round.victims; i++) {
		victims[i] = (struct victim){ .fatal_point = points[i] };
		if (!(pids[i] = fork_worker()))
			be_a_victim(i, round);
		UNTIL(victims[i].is_ready);
	}
	if (!owner_repairs)
		stop_peer();
	for (uint32_t i = 0; i < round.victims; i++) {
		victims[i].may_go = true;
		EQUAL(waitpid(pids[i], &status, 0), pids[i]);
		CHECK(!status || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
		successes |= !status << i;
	}
	if (!owner_repairs) {
		DO(steady, IBV_WR_SEND, .length = round.length);
		successes |= 1 << STEADY;
		continue_peer();
	}
	tell(successes);
	meet();
	for (int i = 0; i < STOCK; i++)
		DO(steady, IBV_WR_SEND, .length = round.length);
	return status;
}

/* The responder */

static struct ibv_comp_channel *channel;
static struct end *ends[MOST_VICTIMS + 1];
static bool is_posted[STOCK];
static int limit_events;

static void restock(void)
{
	for (int slot = 0; slot < STOCK; slot++) {
		if (is_posted[slot])
			continue;
		memset(ends[STEADY]->buf + slot * SLOT, 0, SLOT);
		receive(ends[STEADY], slot, slot * SLOT, SLOT);
		is_posted[slot] = true;
	}
}

/* Gives the sender. */
static int account_for(struct ibv_wc wc, uint32_t length)
{
	int sender = 0;

	while (!ends[sender] || ends[sender]->qp->qp_num != wc.qp_num)
		CHECK(++sender <= STEADY);
	CHECK(wc.wr_id < STOCK && is_posted[wc.wr_id]);
	is_posted[wc.wr_id] = false;
	if (sender == STEADY || wc.status != IBV_WC_WR_FLUSH_ERR) {
		EQUAL(wc.status, IBV_WC_SUCCESS);
		EQUAL(wc.byte_len, length);
		holds(ends[STEADY]->buf + wc.wr_id * SLOT, length, sender);
	}
	return sender;
}

static enum ibv_event_type next_event(void)
{
	struct ibv_async_event event;

	CHECK(readable(context->async_fd, PATIENCE * 1000));
	OK(ibv_get_async_event(context, &event));
	ibv_ack_async_event(&event);
	limit_events += event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED;
	CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED || event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED);
	return event.event_type;
}

/* The first receive that is taken in a round raises the SRQ's event, and its completion the CQ's. */
static void is_woken(struct ibv_cq *cq)
{
	CHECK(readable(channel->fd, PATIENCE * 1000));
	OK(ibv_get_cq_event(channel, &cq, &(void *){ 0 }));
	ibv_ack_cq_events(cq, 1);
	while (!limit_events)
		next_event();
	EQUAL(limit_events, 1);
}

static void serve_round(struct round round, struct shape shared)
{
	int completions = 0, by_sender[STEADY + 1] = { 0 };
	struct ibv_wc wc;

	restock();
	limit_events = 0;
	OK(ibv_req_notify_cq(shared.cq, 0));
	OK(ibv_modify_srq(shared.srq, &(struct ibv_srq_attr){ .srq_limit = STOCK }, IBV_SRQ_LIMIT));
	for (uint32_t i = 0; i < round.victims; i++) {
		if (round.is_first)
			CONNECTED(.size = 4096);
		ends[i] = connect_to_peer(new_end(shared));
	}
	uint64_t successes = hear();
	for (uint32_t i = 0; i < round.victims; i++) {
		move(ends[i], IBV_QPS_ERR);
		while (next_event() != IBV_EVENT_QP_LAST_WQE_REACHED)
			;
	}
	for (; ibv_poll_cq(shared.cq, 1, &wc); completions++) {
		int sender = account_for(wc, round.length);
		EQUAL(++by_sender[sender], 1);
		successes &= ~((uint64_t)!wc.status << sender);
	}
	EQUAL(successes, 0);
	if (completions)
		is_woken(shared.cq);
	for (uint32_t i = 0; i < round.victims; i++) {
		OK(ibv_destroy_qp(ends[i]->qp) | ibv_dereg_mr(ends[i]->mr));
		ends[i] = NULL;
	}

	/* Every receive must still be in the SRQ, once. */
	restock();
	meet();
	for (int i = 0; i < STOCK; i++)
		account_for(next_completion(shared.cq), round.length);
	if (!completions)
		is_woken(shared.cq);
}

static void serve(void)
{
	struct round round;

	channel = MADE(ibv_create_comp_channel(context));
	struct shape shared = {
		.srq = new_srq(STOCK), .cq = MADE(ibv_create_cq(context, 2 * STOCK, NULL, channel, 0)), .size = STOCK * SLOT,
	};
	ends[STEADY] = connect_to_peer(new_end(shared));
	while (hear_bytes(&round, sizeof round), round.victims)
		serve_round(round, shared);
}

static void finish(int kills)
{
	/* Taking a receive and completing it are this many stores at the very least. */
	CHECK(kills > 20);
	dprintf(STDOUT_FILENO, "%d kills\n", kills);
	tell_bytes(&(struct round){ .victims = 0 }, sizeof(struct round));
}

static void kill_at_each_point(bool owner_repairs)
{
	/* In the completion's entry, beside it, and straight into the buffer. A long message that rides
	 * beside it would make a step of each byte. */
	static const struct round rounds[] = {
		{ 1, 8, false }, { 1, 100, false }, { 1, 8, true }, { 1, 100, true }, { 1, SLOT, false },
	};
	int kills = 0;

	if (responder)
		return serve();
	connect_steady();
	for (int i = 0; i < COUNT(rounds); i++)
		for (int point = 0; play_round(rounds[i], &point, owner_repairs); point++)
			kills++;
	finish(kills);
}

PAIR(the_owner_repairs, .processes = true)
{
	kill_at_each_point(true);
}

PAIR(another_sender_repairs, .processes = true)
{
	kill_at_each_point(false);
}

PAIR(the_sender_that_repairs_is_killed_too, .processes = true)
{
	struct round round = { 2, 8, false };
	int kills = 0;

	if (responder)
		return serve();
	connect_steady();
	play_round(round, (int[]){ NEVER, NEVER }, false);
	int first_points = victims[0].points, most_unhindered = first_points;
	for (int first = 1; first < first_points; first += 2) {
		play_round(round, (int[]){ first, NEVER }, false);
		/* One that has nothing to repair is no different from a first victim. */
		if (victims[1].points <= most_unhindered)
			continue;
		for (int second = 1; play_round(round, (int[]){ first, second }, false); second += 2)
			kills++;
	}
	finish(kills);
}
