/* A receiver that is killed as soon as it has polled a message. Its sender must still succeed.
 *
 *     last_message polls     the receiver spins on its CQ, after a long ping-pong
 *     last_message sleeps    it waits for an event, so the library's thread reads the socket
 *     last_message spins     it spins on its buffer instead, and ends by `_exit` */
#include "../conformance/samples/rig.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>

static int peer, completed_sends, is_sender, spins;
static struct end e;
static struct ibv_comp_channel *channel;

static uint32_t exchange(uint32_t number)
{
	MUST(write(peer, &number, 4) == 4 && read(peer, &number, 4) == 4);
	return number;
}

static void connect_to_peer(void)
{
	open_device();
	MUST(channel = ibv_create_comp_channel(ctx));
	e = end_on(IBV_QPT_RC, ibv_create_cq(ctx, 16, NULL, channel, 0), NULL);
	MUST(!bring_up(&e, exchange(e.qp->qp_num)) && !post_recv(&e, part(e.mr, 0, 64)));
}

static void spin_until(enum ibv_wc_opcode opcode)
{
	do {
		/* The sender leaves its core to the receiver, which then reads the socket itself. */
		while (!ibv_poll_cq(e.cq, 1, &wc))
			if (is_sender)
				usleep(20);
		MUST(wc.status == IBV_WC_SUCCESS);
		completed_sends += wc.opcode == IBV_WC_SEND;
	} while (wc.opcode != opcode);
}

static void receive_and_die(int echoes)
{
	struct ibv_cq *cq;
	void *context;

	connect_to_peer();
	memset(e.mr->addr, 0, 64);
	MUST(echoes || !ibv_req_notify_cq(e.cq, 0));
	exchange(0);
	while (spins)
		if (*(volatile char *)e.mr->addr)
			_exit(0);
	for (int i = 0; i < echoes; i++) {
		spin_until(IBV_WC_RECV);
		MUST(!post_recv(&e, part(e.mr, 0, 64)) && !post_send(&e, part(e.mr, 64, 8), IBV_SEND_SIGNALED));
	}
	MUST(echoes || !ibv_get_cq_event(channel, &cq, &context));
	spin_until(IBV_WC_RECV);
	kill(getpid(), SIGKILL);
}

static void send_all(int echoes)
{
	is_sender = 1;
	connect_to_peer();
	memset(e.mr->addr + 64, 1, 8);
	exchange(0);
	for (int i = 0; i < echoes; i++) {
		MUST(!post_recv(&e, part(e.mr, 0, 64)) && !post_send(&e, part(e.mr, 64, 8), IBV_SEND_SIGNALED));
		spin_until(IBV_WC_RECV);
	}
	MUST(!post_send(&e, part(e.mr, 64, 8), IBV_SEND_SIGNALED));
	while (completed_sends <= echoes)
		spin_until(IBV_WC_SEND);
}

/* Runs `side` in a child, and returns its process id. */
static pid_t start(void (*side)(int), int echoes, int socket)
{
	pid_t pid = fork();

	MUST(pid >= 0);
	if (!pid)
		prctl(PR_SET_PDEATHSIG, SIGKILL), peer = socket, side(echoes), exit(0);
	close(socket);
	return pid;
}

int main(int argc, char **argv)
{
	MUST(argc == 2);
	int polls = !strcmp(argv[1], "polls"), echoes = polls ? 200 : 0, ends[2], status;
	cpu_set_t one;

	spins = !strcmp(argv[1], "spins");
	/* On one core, the thread that is woken can run before the thread that woke it goes on. */
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	MUST(polls || spins || !sched_setaffinity(0, sizeof one, &one));
	for (int round = 0; round < (polls ? 3 : 20); round++) {
		MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
		pid_t receiver = start(receive_and_die, echoes, ends[0]), sender = start(send_all, echoes, ends[1]);
		MUST(waitpid(sender, &status, 0) == sender && status == 0);
		MUST(waitpid(receiver, &status, 0) == receiver && status == (spins ? 0 : SIGKILL));
	}
}
