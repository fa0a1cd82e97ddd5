#include "measure.h"

#include <dirent.h>
#include <malloc.h>
#include <sched.h>

long job_size(void)
{
	return atol(MADE(getenv("SIZE")));
}

void figure(const char *name, double value)
{
	if (responder)
		dprintf(STDOUT_FILENO, "%s %.9g\n", name, value);
}

double cpu(void)
{
	struct timespec time;
	OK(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time));
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* Unlike the counters in /proc/self/status, these are exact. */
static long memory(const char *field)
{
	char text[4096] = "";
	int file = open("/proc/self/smaps_rollup", O_RDONLY);

	CHECK(read(file, text, sizeof text - 1) > 0);
	OK(close(file));
	return atol(MADE(strstr(text, field)) + strlen(field)) * KiB;
}

long resident(void)
{
	return memory("Anonymous:") + memory("Pss_Shmem:");
}

long allocated(void)
{
	struct mallinfo2 heap = mallinfo2();
	return heap.uordblks + heap.hblkhd + memory("Pss_Shmem:");
}

int descriptors(void)
{
	DIR *directory = MADE(opendir("/proc/self/fd"));
	int count = -3; /* ".", ".." and the directory itself */

	for (; readdir(directory); count++)
		;
	OK(closedir(directory));
	return count;
}

void pin(int number)
{
	cpu_set_t allowed, one;

	OK(sched_getaffinity(0, sizeof allowed, &allowed));
	number %= CPU_COUNT(&allowed);
	CPU_ZERO(&one);
	for (int core = 0; !CPU_COUNT(&one); core++)
		if (CPU_ISSET(core, &allowed) && !number--)
			CPU_SET(core, &one);
	OK(sched_setaffinity(0, sizeof one, &one));
}

struct ibv_wc spin(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int polled;

	while (!(polled = ibv_poll_cq(cq, 1, &wc)))
		;
	EQUAL(polled, 1);
	EQUAL(wc.status, IBV_WC_SUCCESS);
	return wc;
}

struct end beside(const struct end *model, struct ibv_qp *qp)
{
	struct end end = *model;
	end.qp = qp;
	return end;
}

struct ibv_qp *new_qp(struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = { 128, 128, 4, 4, 64 } };
	return MADE(ibv_create_qp(pd, &init));
}
