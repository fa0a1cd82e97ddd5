/* `system` and `popen` count as forks under a profile that needs ibv_fork_init, but run no fork
 * handlers. These wrappers report them to softverbs_internal_forked in the capi crate. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

void softverbs_internal_forked(void);

/* Finds libc's definition. If we were not preloaded, libc comes before us in the search order. */
static void *find_next(const char *name)
{
	void *next = dlsym(RTLD_NEXT, name);
	void *libc = next ? NULL : dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);

	return libc ? dlsym(libc, name) : next;
}

int system(const char *command)
{
	int (*next)(const char *) = find_next("system");

	softverbs_internal_forked();
	return next ? next(command) : (errno = ENOSYS, -1);
}

FILE *popen(const char *command, const char *mode)
{
	FILE *(*next)(const char *, const char *) = find_next("popen");

	softverbs_internal_forked();
	return next ? next(command, mode) : (errno = ENOSYS, NULL);
}
