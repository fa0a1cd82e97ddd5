/* The suite's main function.
 *
 *     conformance --list                              a line for each test: its name, link and options
 *     conformance TOPIC::CASE[::API][::ARRANGEMENT]   runs one
 *
 * Between processes, the first one is the supervisor: it starts the sides, delivers the signals that they
 * ask for, and ends the case when one fails. */
#include "sides.h"
#include "fixture.h"

#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>

enum arrangement { THREADS, PROCESSES, SECCOMP, PID_NAMESPACES, UNDUMPABLE };
static const char *const arrangements[] = {
	"::threads", "::processes", "::seccomp", "::pid_namespaces", "::undumpable",
};
static const char *const apis[] = { "::post_send", "::wr_api" };

int sides;
bool use_wr_api, has_local_socket;
__thread int side, peer;

static struct verbs_case *cases, *chosen;
static int sockets[MAX_SIDES][2]; /* by requester: the responder's end, then its own */
static int orders[2];           /* the supervisor's end, then the end that the sides share */
static int case_over[2];          /* a pipe that the supervisor closes when the case is over */

struct order {
	int side;
	int signal; /* 0 says that the side has finished */
};

void register_case(struct verbs_case *verbs_case)
{
	struct verbs_case **last = &cases;
	while (*last)
		last = &(*last)->next;
	*last = verbs_case;
}

/* What a side may call */

static int socket_to_peer(void)
{
	return responder ? sockets[peer][0] : sockets[side][1];
}

void oob_send_bytes(const void *bytes, size_t length)
{
	EQUAL(write(socket_to_peer(), bytes, length), length);
}

void oob_recv_bytes(void *bytes, size_t length)
{
	/* Longer than any other wait, so that the side that is stuck reports first. */
	if (!readable(socket_to_peer(), 2 * PATIENCE * 1000))
		fail("side %d says nothing", peer);
	EQUAL(recv(socket_to_peer(), bytes, length, MSG_TRUNC), length);
}

void oob_send(uint64_t value)
{
	oob_send_bytes(&value, sizeof value);
}

uint64_t oob_recv(void)
{
	uint64_t value;
	oob_recv_bytes(&value, sizeof value);
	return value;
}

/* Sends `fd`, or receives a descriptor if that is negative. */
static int pass_descriptor(int fd)
{
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof fd)];
	} control = { .header = { .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS } };
	struct iovec byte = { &(char){ 0 }, 1 };
	struct msghdr message = { .msg_iov = &byte, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control };

	memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
	EQUAL(fd < 0 ? recvmsg(socket_to_peer(), &message, MSG_CMSG_CLOEXEC) : sendmsg(socket_to_peer(), &message, 0), 1);
	memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
	CHECK(fd >= 0);
	return fd;
}

void oob_send_descriptor(int fd)
{
	pass_descriptor(fd);
}

int oob_recv_descriptor(void)
{
	return pass_descriptor(-1);
}

bool oob_readable(void)
{
	return readable(socket_to_peer(), 0);
}

void barrier(void)
{
	oob_send_bytes("", 1);
	oob_recv_bytes(&(char){ 0 }, 1);
}

void barrier_all(void)
{
	if (requester) {
		barrier();
		return;
	}
	FOR_EACH_REQUESTER
		oob_recv_bytes(&(char){ 0 }, 1);
	FOR_EACH_REQUESTER
		oob_send_bytes("", 1);
}

static void signal_peer(int signal)
{
	struct order order = { peer, signal };
	CHECK(chosen->processes);
	EQUAL(write(orders[1], &order, sizeof order), sizeof order);
	EQUAL(read(orders[1], &order, sizeof order), sizeof order);
}

void stop_peer(void)
{
	signal_peer(SIGSTOP);
}

void continue_peer(void)
{
	signal_peer(SIGCONT);
}

void kill_peer(void)
{
	signal_peer(SIGKILL);
}

void wait_for_case_end(void)
{
	EQUAL(TEMP_FAILURE_RETRY(read(case_over[0], &(char){ 0 }, 1)), 0);
}

pid_t fork_worker(void)
{
	pid_t worker = fork();
	CHECK(worker >= 0);
	if (!worker)
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	return worker;
}

/* Arrangements */

static void *run_side(void *number)
{
	side = (intptr_t)number;
	peer = responder ? 1 : 0;
	if (!chosen->unopened)
		open_device();
	chosen->run();
	return NULL;
}

static void run_in_threads(void)
{
	pthread_t threads[MAX_SIDES];
	for (intptr_t i = 1; i < sides; i++)
		threads[i] = start_thread(run_side, (void *)i);
	run_side(0);
	for (int i = 1; i < sides; i++)
		join_thread(threads[i]);
}

static void refuse_process_vm_calls(void)
{
	filter_system_calls(SYS_process_vm_writev, SYS_process_vm_readv, SECCOMP_RET_ERRNO | EPERM);
	CHECK(syscall(SYS_process_vm_writev, getpid(), NULL, 0, NULL, 0, 0) == -1 && errno == EPERM);
}

static void map_to_itself(const char *path, unsigned id)
{
	FILE *map = MADE(fopen(path, "w"));
	fprintf(map, "%u %u 1", id, id);
	OK(fclose(map));
}

static void unshare_pids(void)
{
	uid_t user = geteuid();
	gid_t group = getegid();
	if (!unshare(CLONE_NEWPID))
		return;
	OK(unshare(CLONE_NEWUSER | CLONE_NEWPID));
	map_to_itself("/proc/self/uid_map", user);
	/* A case can make a user namespace of its own only if its group is mapped too. */
	FILE *setgroups = MADE(fopen("/proc/self/setgroups", "w"));
	fputs("deny", setgroups);
	OK(fclose(setgroups));
	map_to_itself("/proc/self/gid_map", group);
}

/* Like fork, but the child is process 2 of a new PID namespace. An intermediate process makes the namespace and
 * exits, which leaves the child to the supervisor. */
static pid_t fork_into_namespace(void)
{
	int answer[2]; /* not `orders`, on which earlier sides may be talking already */
	OK(pipe2(answer, O_CLOEXEC));
	pid_t child, intermediate = fork();
	if (intermediate) {
		exits_cleanly(intermediate);
		EQUAL(read(answer[0], &child, sizeof child), sizeof child);
		close(answer[0]), close(answer[1]);
		return child;
	}
	close(case_over[1]);
	unshare_pids();
	if (!fork()) {
		/* The namespace ends with its process 1, which therefore stays for as long as the supervisor. */
		close(orders[0]);
		poll(&(struct pollfd){ .fd = orders[1] }, 1, -1);
		_exit(0);
	}
	if (!(child = fork()))
		return 0;
	EQUAL(write(answer[1], &child, sizeof child), sizeof child);
	_exit(0);
}

static pid_t start_side(intptr_t number, enum arrangement arrangement)
{
	pid_t child = arrangement == PID_NAMESPACES ? fork_into_namespace() : fork_worker();
	if (child)
		return child;
	if (arrangement != PID_NAMESPACES)
		close(case_over[1]);
	close(orders[0]);
	if (arrangement == SECCOMP)
		refuse_process_vm_calls();
	/* Then side 1 shares no memory, and exchanges packets with the others on a local socket. */
	if (arrangement == UNDUMPABLE && number == 1)
		OK(prctl(PR_SET_DUMPABLE, 0));
	has_local_socket = arrangement == UNDUMPABLE;
	run_side((void *)number);
	EQUAL(write(orders[1], &(struct order){ number, 0 }, sizeof(struct order)), sizeof(struct order));
	wait_for_case_end();
	exit(0);
}

static void end_if_a_side_has_died(const pid_t *pids)
{
	for (int i = 0, status; i < sides; i++) {
		if (!pids[i] || waitpid(pids[i], &status, WNOHANG) != pids[i])
			continue;
		if (WIFSIGNALED(status))
			printf("side %d: %s\n", i, strsignal(WTERMSIG(status)));
		exit(WIFEXITED(status) && WEXITSTATUS(status) == CANNOT_RUN ? CANNOT_RUN : 1);
	}
}

static void run_in_processes(enum arrangement arrangement)
{
	pid_t pids[MAX_SIDES];
	bool finished[MAX_SIDES] = { false };
	sigset_t deaths;

	OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
	OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, orders));
	OK(pipe2(case_over, O_CLOEXEC));
	for (int i = 0; i < sides; i++)
		pids[i] = start_side(i, arrangement);

	sigemptyset(&deaths);
	sigaddset(&deaths, SIGCHLD);
	OK(sigprocmask(SIG_BLOCK, &deaths, NULL));
	struct pollfd news[] = { { orders[0], POLLIN, 0 }, { signalfd(-1, &deaths, 0), POLLIN, 0 } };
	for (int running = sides; running;) {
		struct signalfd_siginfo death;
		struct order order;

		end_if_a_side_has_died(pids);
		CHECK(poll(news, COUNT(news), -1) > 0);
		if (news[1].revents)
			EQUAL(read(news[1].fd, &death, sizeof death), sizeof death);
		if (!news[0].revents)
			continue;
		EQUAL(read(orders[0], &order, sizeof order), sizeof order);
		if (order.signal) {
			int status;
			OK(kill(pids[order.side], order.signal));
			if (order.signal != SIGCONT) {
				EQUAL(waitpid(pids[order.side], &status, WUNTRACED), pids[order.side]);
				EQUAL(WIFSTOPPED(status) ? WSTOPSIG(status) : WTERMSIG(status), order.signal);
			}
			EQUAL(write(orders[0], &order, sizeof order), sizeof order);
		}
		if (order.signal == SIGKILL)
			pids[order.side] = 0;
		if ((!order.signal || order.signal == SIGKILL) && !finished[order.side]) {
			finished[order.side] = true;
			running--;
		}
	}
	close(case_over[1]);
	for (int i = 0; i < sides; i++)
		if (pids[i])
			exits_cleanly(pids[i]);
}

static void run(struct verbs_case *verbs_case, int api, enum arrangement arrangement)
{
	chosen = verbs_case;
	sides = chosen->sides;
	use_wr_api = api;
	alarm(3 * PATIENCE); /* for a verb that never returns */
	CHECK(sides <= MAX_SIDES);
	for (int i = 1; i < sides; i++)
		OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets[i]));
	if (arrangement == THREADS)
		run_in_threads();
	else
		run_in_processes(arrangement);
	exit(0);
}

/* Lists the tests of a case, or runs the one that is wanted. */
static void list_or_run(struct verbs_case *c, const char *wanted)
{
	const char *topic = basename(c->file);
	int first = c->processes ? PROCESSES : THREADS;
	int last = c->sides == 1 || c->by_process_id ? first : c->shared_memory ? PID_NAMESPACES : UNDUMPABLE;
	char name[200];

	for (int api = 0; api <= c->both_apis; api++)
		for (int arrangement = first; arrangement <= last; arrangement++) {
			snprintf(name, sizeof name, "%.*s::%s%s%s", (int)strcspn(topic, "."), topic, c->name,
				 c->both_apis ? apis[api] : "", c->sides > 1 ? arrangements[arrangement] : "");
			if (!wanted)
				printf("%s\t%s\t%s\n", name,
				       c->fast_path ? "fast" : c->shared_memory ? "shm" : "any", c->options ?: "");
			else if (!strcmp(name, wanted))
				run(c, api, arrangement);
		}
}

int main(int argc, char **argv)
{
	bool listing = argc == 2 && !strcmp(argv[1], "--list");

	for (struct verbs_case *c = cases; c && argc == 2; c = c->next)
		list_or_run(c, listing ? NULL : argv[1]);
	if (listing)
		return 0;
	fprintf(stderr, "usage: %s --list | TEST\n", argv[0]);
	return 2;
}
