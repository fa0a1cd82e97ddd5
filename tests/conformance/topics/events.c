/* Completion channels and asynchronous events: when they fire, and how their descriptors behave. */
#include "../harness/copies.h"
#include "../harness/streams.h"

#include <linux/seccomp.h>
#include <sys/epoll.h>
#include <sys/syscall.h>

static __thread struct ibv_comp_channel *channel;

static struct ibv_cq *cq_on_channel(void)
{
	channel = channel ?: MADE(ibv_create_comp_channel(context));
	return MADE(ibv_create_cq(context, 256, MADE(malloc(1)), channel, 0));
}

static struct ibv_cq *next_cq_event(void)
{
	struct ibv_cq *cq;
	void *cq_context;

	CHECK(readable(channel->fd, PATIENCE * 1000));
	OK(ibv_get_cq_event(channel, &cq, &cq_context));
	CHECK(cq_context == cq->cq_context);
	ibv_ack_cq_events(cq, 1);
	return cq;
}

static void channel_is_quiet(void)
{
	CHECK(!readable(channel->fd, QUIET_MS));
}

/* One message reaches the responder's CQ, and stays there. */
static void deliver(struct end *e, unsigned flags)
{
	if (responder)
		receive(e, 1, 0, 100);
	barrier();
	if (requester)
		DO(e, IBV_WR_SEND, .length = 8, .flags = flags);
	barrier();
}

PAIR(arming_is_one_shot_and_only_later_completions_count)
{
	struct end *e = CONNECTED(.cq = cq_on_channel());

	deliver(e, 0);
	if (responder) {
		OK(ibv_req_notify_cq(e->cq, 0));
		OK(ibv_req_notify_cq(e->cq, 0));
		channel_is_quiet();
	}
	deliver(e, 0);
	if (responder)
		CHECK(next_cq_event() == e->cq);
	deliver(e, 0);
	channel_is_quiet();
}

PAIR(a_send_completion_fires_too)
{
	struct end *e = CONNECTED(.cq = cq_on_channel());

	OK(ibv_req_notify_cq(e->cq, 0));
	POST(e, IBV_WR_RDMA_WRITE, .length = 8, .unsignaled = true);
	channel_is_quiet();
	POST(e, IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
	CHECK(next_cq_event() == e->cq);
	succeeds(e->cq, 1);
}

PAIR(solicited_only_waits_for_a_solicited_message, .both_apis = true)
{
	struct end *e = CONNECTED(.cq = cq_on_channel());

	OK(ibv_req_notify_cq(e->cq, 1));
	deliver(e, 0);
	channel_is_quiet();
	deliver(e, IBV_SEND_SOLICITED);
	if (responder)
		CHECK(next_cq_event() == e->cq);
	else
		channel_is_quiet();
}

PAIR(solicited_only_fires_on_errors)
{
	struct end *e = CONNECTED(.cq = cq_on_channel());

	OK(ibv_req_notify_cq(e->cq, 1));
	if (responder)
		receive(e, 1, 0, 4);
	barrier();
	if (requester)
		POST(e, IBV_WR_SEND, .id = 1, .length = 8);
	CHECK(next_cq_event() == e->cq);
	completes(e->cq, 1, requester ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_LOC_LEN_ERR);
}

PAIR(arming_for_solicited_does_not_narrow_an_earlier_request)
{
	struct end *e = CONNECTED(.cq = cq_on_channel());

	OK(ibv_req_notify_cq(e->cq, 0));
	OK(ibv_req_notify_cq(e->cq, 1));
	deliver(e, 0);
	CHECK(next_cq_event() == e->cq);
}

PAIR(a_peers_mistake_wakes_a_sleeper_with_the_flush)
{
	struct end *e = CONNECTED(.cq = cq_on_channel());

	receive(e, 1, 0, 8);
	OK(ibv_req_notify_cq(e->cq, 0));
	barrier();
	if (requester) {
		FAILS(e, IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE, .length = 8, .remote = MiB);
	} else {
		CHECK(next_cq_event() == e->cq);
		completes(e->cq, 1, IBV_WC_WR_FLUSH_ERR);
	}
}

PAIR(many_cqs_share_a_channel)
{
	enum { CQS = 400 };
	struct end *ends[CQS];

	for (int i = 0; i < CQS; i++) {
		ends[i] = END(.cq = cq_on_channel(), .depth = 2, .size = 4096);
		exchange_qp_info(ends[i]);
		bring_up(ends[i]);
		OK(ibv_req_notify_cq(ends[i]->cq, 0));
		if (responder)
			receive(ends[i], 1, 0, 0);
	}
	barrier();
	for (int i = 0; requester && i < CQS; i++)
		POST(ends[i], IBV_WR_SEND, .id = 1);
	barrier();
	for (int i = 0; i < CQS; i++)
		succeeds(next_cq_event(), 1);
	channel_is_quiet();
}

/* Each side sleeps unless a poll after arming finds the other's message, so the two race in every round. */
PAIR(no_wake_up_is_lost)
{
	struct ibv_cq *cq = cq_on_channel(), *woken;
	struct end *e = CONNECTED(.recv_cq = cq);
	struct ibv_wc wc;
	void *cq_context;

	receive(e, 0, 0, 0);
	barrier();
	for (int round = 0; round < 2000; round++) {
		if (requester)
			DO(e, IBV_WR_SEND);
		for (volatile int delay = round * 7 % 1500; delay; delay--)
			;
		for (;;) {
			OK(ibv_req_notify_cq(cq, 0));
			if (ibv_poll_cq(cq, 1, &wc))
				break;
			if (round % 2) {
				next_cq_event();
			} else {
				OK(ibv_get_cq_event(channel, &woken, &cq_context));
				ibv_ack_cq_events(woken, 1);
			}
		}
		CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == (uint64_t)round);
		receive(e, round + 1, 0, 0);
		if (responder)
			DO(e, IBV_WR_SEND);
	}
}

static int watch_edges(int fd)
{
	int epoll = epoll_create1(EPOLL_CLOEXEC);
	OK(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK));
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN | EPOLLET }));
	return epoll;
}

static void sees_an_edge(int epoll)
{
	EQUAL(epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, PATIENCE * 1000), 1);
}

/* Some programs take one event for each edge, and never read on until EAGAIN. */
PAIR(a_channel_works_with_edge_triggered_epoll)
{
	struct end *e = CONNECTED(.cq = cq_on_channel());
	int epoll = watch_edges(channel->fd);
	struct ibv_cq *cq;
	void *cq_context;

	for (int round = 0; round < 20; round++) {
		OK(ibv_req_notify_cq(e->cq, 0));
		deliver(e, 0);
		sees_an_edge(epoll);
		CHECK(next_cq_event() == e->cq);
	}
	CHECK(ibv_get_cq_event(channel, &cq, &cq_context) == -1 && errno == EAGAIN);
}

static void see_the_peer_die(void)
{
	kill_peer();
	until_the_device_sleeps();
}

/* The requester raises an event, and is killed while the responder is in the middle of taking it. */
static void take_an_event_of_a_dying_peer(void (*when_it_has_raised_it)(void))
{
	struct end *e = CONNECTED(.cq = cq_on_channel());

	peers_can_talk(e);
	if (requester) {
		barrier();
		after_sending_a_token = when_it_has_raised_it;
		DO(e, IBV_WR_SEND, .length = 8);
		barrier();
		return wait_for_case_end();
	}
	receive(e, 1, 0, 8);
	OK(ibv_req_notify_cq(e->cq, 0));
	barrier();
	barrier();
	after_receiving_a_token = see_the_peer_die;
	CHECK(next_cq_event() == e->cq);
	succeeds(e->cq, 1);
}

PAIR(a_peers_death_doubles_no_event, .processes = true, .shared_memory = true)
{
	take_an_event_of_a_dying_peer(NULL);
	channel_is_quiet();
}

static void wait_to_be_killed(void)
{
	barrier();
	wait_for_case_end();
}

/* Nobody knows whether that peer has sent its token, so the event may come twice. */
PAIR(a_readable_channel_has_an_event_after_a_peer_died_raising_one, .processes = true, .shared_memory = true)
{
	take_an_event_of_a_dying_peer(wait_to_be_killed);
	OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	if (readable(channel->fd, QUIET_MS))
		next_cq_event();
	channel_is_quiet();
}

static void say_so_and_stop(int signal)
{
	EQUAL(signal, SIGSYS);
	stop_self_soon();
	oob_send(true);
	wait_for_case_end();
}

/* A peer that finds the channel's socket full rings the doorbell instead. */
static void stop_at_the_doorbell_if_the_channel_is_full(void)
{
	if (errno != EAGAIN)
		return;
	signal(SIGSYS, say_so_and_stop);
	filter_system_calls(SYS_sendmsg, SYS_sendmsg, SECCOMP_RET_TRAP);
}

CASE(a_peer_that_is_stopped_at_a_full_channel_holds_up_no_event, .sides = 3, .processes = true, .shared_memory = true)
{
	if (requester) {
		for (struct end *e = CONNECTED(); oob_recv(); oob_send(false)) {
			after_sending_a_token = side == 1 ? stop_at_the_doorbell_if_the_channel_is_full : NULL;
			errno = 0;
			DO(e, IBV_WR_SEND, .length = 8);
		}
		return;
	}
	struct ibv_cq *cq = cq_on_channel();
	struct end *ends[3];
	int armings = 0;

	FOR_EACH_REQUESTER
		ends[peer] = CONNECTED(.cq = cq);
	for (bool has_stopped = false; !has_stopped; armings++) {
		receive(ends[1], 1, 0, 8);
		OK(ibv_req_notify_cq(cq, 0));
		oob_send(true);
		has_stopped = oob_recv();
		succeeds(cq, 1);
	}
	UNTIL(peer_has_stopped());
	peer = 2;
	receive(ends[2], 2, 0, 8);
	oob_send(true);
	oob_recv();
	oob_send(false);
	while (armings--)
		next_cq_event();
	peer = 1;
	kill_peer();
}

/* Raises an asynchronous event about a new SRQ. */
static struct ibv_srq *starved_srq(void)
{
	struct ibv_srq *srq = new_srq(8);
	OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 4 }, IBV_SRQ_LIMIT));
	return srq;
}

SOLO(async_events_work_with_edge_triggered_epoll_and_keep_their_order)
{
	int epoll = watch_edges(context->async_fd);
	struct ibv_srq *srqs[300];
	struct ibv_async_event event;

	for (int i = 0; i < COUNT(srqs); i++) {
		srqs[i] = starved_srq();
		if (i < 3)
			sees_an_edge(epoll);
	}
	for (int i = 0; i < COUNT(srqs); i++)
		raises(IBV_EVENT_SRQ_LIMIT_REACHED, srqs[i]);
	CHECK(ibv_get_async_event(context, &event) == -1 && errno == EAGAIN);
	no_event();
}

SOLO(an_event_goes_to_the_context_of_its_object)
{
	struct ibv_context *first = context;

	open_device();
	struct ibv_srq *srq = starved_srq();
	CHECK(!readable(first->async_fd, QUIET_MS));
	raises(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
}

/* These two return the errno of a failed wait, or null. */
static void *wait_for_cq_event(void *its_channel)
{
	struct ibv_cq *cq;
	void *cq_context;
	return ibv_get_cq_event(its_channel, &cq, &cq_context) ? (void *)(intptr_t)errno : NULL;
}

static void *wait_for_async_event(void *its_context)
{
	struct ibv_async_event event;
	return ibv_get_async_event(its_context, &event) ? (void *)(intptr_t)errno : NULL;
}

/* Raises a completion event on the channel. */
static struct end *fire(void)
{
	struct end *e = END(.cq = cq_on_channel());
	move(e, IBV_QPS_INIT);
	receive(e, 1, 0, 0);
	OK(ibv_req_notify_cq(e->cq, 0));
	move(e, IBV_QPS_ERR);
	return e;
}

static void ignore(int signal)
{
	(void)signal;
}

SOLO(a_signal_interrupts_a_wait)
{
	cq_on_channel();
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL));
	pthread_t waiters[] = { start_thread(wait_for_cq_event, channel), start_thread(wait_for_async_event, context) };

	for (int i = 0; i < 2; i++) {
		void *result;
		UNTIL((pthread_kill(waiters[i], SIGUSR1), pthread_tryjoin_np(waiters[i], &result) == 0));
		EQUAL((intptr_t)result, EINTR);
	}
}

SOLO(a_wait_is_restarted_if_the_handler_asks_for_that)
{
	cq_on_channel();
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, NULL));
	pthread_t waiters[] = { start_thread(wait_for_cq_event, channel), start_thread(wait_for_async_event, context) };

	for (int i = 0; i < 20; i++) {
		pause_ms(1);
		OK(pthread_kill(waiters[i % 2], SIGUSR1));
	}
	fire();
	starved_srq();
	CHECK(!join_thread(waiters[0]) && !join_thread(waiters[1]));
}

SOLO(a_waiting_thread_can_be_cancelled)
{
	cq_on_channel();
	for (int delay = 0; delay <= QUIET_MS; delay += QUIET_MS) {
		pthread_t waiters[] = { start_thread(wait_for_cq_event, channel), start_thread(wait_for_async_event, context) };
		pause_ms(delay);
		for (int i = 0; i < 2; i++) {
			OK(pthread_cancel(waiters[i]));
			CHECK(join_thread(waiters[i]) == PTHREAD_CANCELED);
		}
	}
	struct end *e = fire();
	CHECK(next_cq_event() == e->cq);
	raises(IBV_EVENT_SRQ_LIMIT_REACHED, starved_srq());
	free_end(e);
}

static void *poll_until_cancelled(void *cq)
{
	for (struct ibv_wc wc;; pthread_testcancel())
		EQUAL(ibv_poll_cq(cq, 1, &wc), 0);
	return NULL;
}

SOLO(a_polling_thread_can_be_cancelled)
{
	struct end *a = END(), *b = END();

	join(a, b);
	for (int delay = 0; delay < 10; delay++) {
		pthread_t poller = start_thread(poll_until_cancelled, b->cq);
		pause_ms(delay);
		OK(pthread_cancel(poller));
		CHECK(join_thread(poller) == PTHREAD_CANCELED);
	}
	carries_a_send(a, b);
}

static void *destroy_cq(void *cq)
{
	return (void *)(intptr_t)ibv_destroy_cq(cq);
}

static void *destroy_qp(void *qp)
{
	return (void *)(intptr_t)ibv_destroy_qp(qp);
}

static void *destroy_srq(void *srq)
{
	return (void *)(intptr_t)ibv_destroy_srq(srq);
}

static pthread_t blocks(void *(*destroy)(void *), void *object)
{
	pthread_t thread = start_thread(destroy, object);
	pause_ms(QUIET_MS);
	EQUAL(pthread_tryjoin_np(thread, NULL), EBUSY);
	return thread;
}

SOLO(destroying_a_cq_waits_for_the_acknowledgement)
{
	struct end *e = fire();

	CHECK(!wait_for_cq_event(channel));
	OK(ibv_destroy_qp(e->qp));
	pthread_t destroyer = blocks(destroy_cq, e->cq);
	ibv_ack_cq_events(e->cq, 1);
	CHECK(!join_thread(destroyer));
}

static void waits_for_the_async_event(void *(*destroy)(void *), void *object)
{
	struct ibv_async_event event;

	OK(ibv_get_async_event(context, &event));
	CHECK(event.element.qp == object);
	pthread_t destroyer = blocks(destroy, object);
	ibv_ack_async_event(&event);
	CHECK(!join_thread(destroyer));
}

SOLO(destroying_a_qp_or_srq_waits_for_the_acknowledgement)
{
	struct end *e = END(.srq = new_srq(8));

	waits_for_the_async_event(destroy_srq, starved_srq());
	move(e, IBV_QPS_INIT);
	move(e, IBV_QPS_ERR);
	waits_for_the_async_event(destroy_qp, e->qp);
}

SOLO(events_that_were_never_taken_go_with_their_object)
{
	struct end *doomed = fire();
	struct ibv_srq *doomed_srq = starved_srq();

	CHECK(readable(channel->fd, PATIENCE * 1000) && readable(context->async_fd, PATIENCE * 1000));
	free_end(doomed);
	OK(ibv_destroy_srq(doomed_srq));
	channel_is_quiet();
	no_event();
	struct end *kept = fire();
	CHECK(next_cq_event() == kept->cq);
}
