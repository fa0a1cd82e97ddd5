/* Preloaded into rping, to remove a race of its own.
 *
 * rping destroys its event channel without stopping the thread that reads it. That thread is normally asleep
 * in rdma_get_cm_event by then. If it was preempted between two events, it passes a destroyed channel, and is
 * rightly refused. With this library the thread either sleeps in the call already, or never makes it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NEXT(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))

/* The id of the thread that is in rdma_get_cm_event, or 0. */
static atomic_int reader;
static atomic_bool is_closing;

/* Whether the thread is blocked in a system call, and not merely waiting for a lock. */
static bool waits_for_event(int thread)
{
	char path[64];
	long number = -1;

	snprintf(path, sizeof path, "/proc/self/task/%d/syscall", thread);
	FILE *file = fopen(path, "re");
	if (!file)
		return false;
	bool is_blocked = fscanf(file, "%ld", &number) == 1 && number >= 0;
	fclose(file);
	return is_blocked && number != SYS_futex;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	reader = syscall(SYS_gettid);
	while (is_closing)
		pause();
	int result = NEXT(rdma_get_cm_event)(channel, event);
	reader = 0;
	return result;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	is_closing = true;
	for (int thread; (thread = reader) && !waits_for_event(thread);)
		usleep(1000);
	NEXT(rdma_destroy_event_channel)(channel);
}
