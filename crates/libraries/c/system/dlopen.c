/*
 * Lets `--system` see programs that open libibverbs or librdmacm at run time, as NCCL does.
 *
 * dlsym() on the real library's handle would find the real functions. So the program gets the handle of a
 * shim instead, which has no code, and depends first on this library and then on the real one.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

typedef void *open_function(const char *, int);

/* The shim for the library `file`, if it is one of the two. build.rs has the same names. */
static const char *shim_for(const char *file)
{
	const char *slash = strrchr(file, '/');
	const char *name = slash ? slash + 1 : file;

	if (!strncmp(name, "libibverbs.so", strlen("libibverbs.so")))
		return "libsoftverbs-system-ibverbs.so";
	if (!strncmp(name, "librdmacm.so", strlen("librdmacm.so")))
		return "libsoftverbs-system-rdmacm.so";
	return NULL;
}

/* The real library is never closed, because this one keeps pointers to its functions. */
__attribute__((cold, noinline))
static void *open_through_shim(open_function *next, const char *file, int mode, const char *shim)
{
	void *real = next(file, mode), *handle;
	char path[PATH_MAX];
	const char *slash;
	Dl_info self;

	if (!real || !dladdr((void *)shim_for, &self) || !(slash = strrchr(self.dli_fname, '/')))
		return real;
	snprintf(path, sizeof path, "%.*s/%s", (int)(slash - self.dli_fname), self.dli_fname, shim);
	handle = next(path, mode & ~RTLD_NOLOAD);
	return handle ? handle : real;
}

void *dlopen(const char *file, int mode)
{
	static open_function *found;
	open_function *next = __atomic_load_n(&found, __ATOMIC_RELAXED);
	const char *shim = file ? shim_for(file) : NULL;

	if (!next)
		__atomic_store_n(&found, next = dlsym(RTLD_NEXT, "dlopen"), __ATOMIC_RELAXED);
	if (shim)
		return open_through_shim(next, file, mode, shim);
	/* This must compile to a jump: the loader takes the caller's RUNPATH from the return address. */
	return next(file, mode);
}
