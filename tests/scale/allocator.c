/* What the hooks add to malloc and free. */
#include "measure.h"

#include <dlfcn.h>

enum { LIVE = 1024, ROUNDS = 41 };

/* Replaces SIZE random blocks of a live set. Most are small, and one in 16 has up to 16 KiB. */
static double churn(void (*release)(void *))
{
	static char *blocks[LIVE];
	long count = job_size();
	uint32_t state = 1;
	double began = now();

	for (long i = 0; i < count; i++) {
		state = state * 1664525 + 1013904223;
		char **block = &blocks[state >> 22];
		release(*block);
		*block = malloc(8 + (state >> 8) % (state & 0xf0 ? 512 : 16 * KiB));
		**block = 1;
	}
	return (now() - began) / count;
}

static int ascending(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* The hook's free takes turns with glibc's own, on the same heap. */
static void compare(const char *name)
{
	void (*hooked)(void *) = MADE(dlsym(RTLD_DEFAULT, "free"));
	void (*bare)(void *) = MADE(dlsym(dlopen("libc.so.6", RTLD_NOW), "free"));
	double added[ROUNDS];

	CHECK(hooked != bare);
	churn(bare);
	for (int i = 0; i < ROUNDS; i++) {
		double first = churn(i % 2 ? bare : hooked), second = churn(i % 2 ? hooked : bare);
		added[i] = (i % 2 ? second / first : first / second) - 1;
	}
	qsort(added, ROUNDS, sizeof *added, ascending);
	figure(name, added[ROUNDS / 2]);
}

SOLO(churning)
{
	pin(0);
	compare("none");
	new_mr(pages(64 * KiB), 64 * KiB, FULL_ACCESS);
	compare("mapped");
	new_mr(MADE(malloc(64 * KiB)), 64 * KiB, FULL_ACCESS);
	compare("heap");
	figure("pair", churn(free));
}
