/* Hooks that let a program close or replace the descriptors that it does not know, without taking the
 * library's hidden ones away. The other half is fd/hooks.rs in the os crate.
 *
 * Closing a hidden descriptor succeeds and does nothing, as a program that has found it in
 * /proc/self/fd expects. The hooks of capset and prctl are here too, since `syscall` can reach them all.
 * Every hook is async-signal-safe, and can run in the child of a vfork. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/prctl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "next.h"

/* The headers may be older than the kernel and the libc that we run on. */
#ifndef SYS_close_range
#define SYS_close_range 436
#endif
enum { RANGE_UNSHARE = 1 << 1 };
int close_range(unsigned first, unsigned last, int flags);
void closefrom(int first);

/* `DescriptorCallbacks` in hooks.rs of the capi crate. */
struct descriptor_callbacks {
	void (*enter)(void);
	void (*leave)(void);
	int (*first_hidden)(int first, int last);
	bool (*move_away)(int fd);
	bool (*shares_only_with_us)(void);
	void (*spread_capabilities)(void);
};

/* Null until the program's first verbs call. */
static const struct descriptor_callbacks *library;

static struct {
	void *close, *close_range, *closefrom, *dup2, *dup3, *prctl, *syscall;
} next;

/* A signal handler cannot call dlsym, so all are looked up as the program loads. */
__attribute__((constructor)) static void look_up_all(void)
{
	/* An old libc lacks the first two. The later hits clear the error that a miss leaves for `dlerror`. */
	(void)NEXT(close_range), (void)NEXT(closefrom);
	(void)NEXT(close), (void)NEXT(dup2), (void)NEXT(dup3), (void)NEXT(syscall);
	look_up(&next.prctl, "prctl");
}

typedef long syscall_function(long, long, long, long, long, long, long);

/* For calls that come before the constructor, perhaps from an allocator that dlsym would reenter. */
static long bare_syscall(long number, long a, long b, long c, long d, long e, long f)
{
#ifdef __x86_64__
	register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
	long result = number;
	__asm__ volatile("syscall" : "+a"(result) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
#else
	register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
	register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;
	__asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
	long result = x0;
#endif
	return result < 0 && result >= -4095 ? (errno = -result, -1) : result;
}

static syscall_function *next_syscall(void)
{
	return (syscall_function *)LOAD(next.syscall) ?: bare_syscall;
}

#define SYSCALL(name, a, b, c) next_syscall()(SYS_##name, a, b, c, 0, 0, 0)

/* Each operation below has two ways to go on: by libc's function, or by the system call. */

static int close_by_syscall(int fd)
{
	return SYSCALL(close, fd, 0, 0);
}

static int close_range_by_syscall(unsigned first, unsigned last, int flags)
{
	return SYSCALL(close_range, first, last, flags);
}

static int dup3_by_syscall(int from, int to, int flags)
{
	return SYSCALL(dup3, from, to, flags);
}

static int dup2_by_syscall(int from, int to, int unused)
{
	(void)unused;
#ifdef SYS_dup2
	return SYSCALL(dup2, from, to, 0);
#else
	return from != to ? dup3_by_syscall(from, to, 0) : SYSCALL(fcntl, to, F_GETFD, 0) < 0 ? -1 : to;
#endif
}

static int dup2_by_libc(int from, int to, int unused)
{
	return NEXT(dup2) ? NEXT(dup2)(from, to) : dup2_by_syscall(from, to, unused);
}

/* The library's functions may change errno, which these wrappers keep. */

static bool enter(void)
{
	const struct descriptor_callbacks *attached = __atomic_load_n(&library, __ATOMIC_ACQUIRE);
	if (attached)
		attached->enter();
	return attached;
}

static int first_hidden(unsigned first, unsigned last)
{
	int error = errno;
	int fd = first > INT_MAX ? -1 : library->first_hidden(first, last > INT_MAX ? INT_MAX : last);
	errno = error;
	return fd;
}

static bool is_open(int fd)
{
	int error = errno;
	bool is_open = SYSCALL(fcntl, fd, F_GETFD, 0) >= 0 || errno != EBADF;
	errno = error;
	return is_open;
}

/* Whether the caller's descriptor table must stay shared, because only the library's threads share it. */
static bool keeps_sharing(void)
{
	int error = errno;
	bool keeps = LOAD(library) && library->shares_only_with_us();
	errno = error;
	return keeps;
}

/* Ends a call that may have changed the caller's capabilities, which the library's threads must follow. */
static long after_capabilities_change(long result)
{
	int error = errno;
	if (result == 0 && LOAD(library))
		library->spread_capabilities();
	errno = error;
	return result;
}

static int close_unless_hidden(int fd, int (*go_on)(int))
{
	int result = 0, cancel_state;

	if (!enter())
		return go_on(fd);
	/* The library cannot be given a number that is in use. Closing that may block, so it need not wait. */
	bool is_hidden = first_hidden(fd, fd) >= 0;
	if (!is_hidden && is_open(fd)) {
		library->leave();
		return go_on(fd);
	}
	if (!is_hidden) {
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
		result = go_on(fd);
		pthread_setcancelstate(cancel_state, NULL);
	}
	library->leave();
	return result;
}

static int close_range_but_hidden(unsigned first, unsigned last, int flags, int (*go_on)(unsigned, unsigned, int))
{
	/* Any other flag sets FD_CLOEXEC, which the hidden descriptors have, or is refused. */
	if (first > last || flags & ~RANGE_UNSHARE || !enter())
		return go_on(first, last, flags);
	if (flags && keeps_sharing())
		flags = 0;
	/* An empty range still unshares, and shows whether the kernel has the call. */
	int failed = go_on(UINT_MAX, UINT_MAX, flags);
	for (int hidden; !failed && (hidden = first_hidden(first, last)) >= 0; first = hidden + 1)
		if (first < (unsigned)hidden)
			failed = go_on(first, hidden - 1, flags);
	if (!failed && first <= last)
		failed = go_on(first, last, flags);
	library->leave();
	return failed;
}

static int replace(int from, int to, int flags, int (*go_on)(int, int, int))
{
	if (from == to || !enter())
		return go_on(from, to, flags);
	int error = errno, result = -1;
	bool is_hidden = first_hidden(to, to) >= 0;
	if (is_hidden && !library->move_away(to)) {
		errno = EMFILE;
	} else {
		errno = error;
		result = go_on(from, to, flags);
		if (result < 0 && is_hidden) {
			error = errno;
			close_by_syscall(to);
			errno = error;
		}
	}
	library->leave();
	return result;
}

int close(int fd)
{
	return close_unless_hidden(fd, NEXT(close) ?: close_by_syscall);
}

int close_range(unsigned first, unsigned last, int flags)
{
	return close_range_but_hidden(first, last, flags, LOAD(next.close_range) ?: close_range_by_syscall);
}

void closefrom(int first)
{
	void (*next_closefrom)(int) = LOAD(next.closefrom);
	bool has_entered = enter();

	first = first < 0 ? 0 : first;
	/* Before Linux 5.9 there is no close_range. */
	for (int hidden; has_entered && (hidden = first_hidden(first, INT_MAX)) >= 0; first = hidden + 1)
		if (first < hidden && close_range_by_syscall(first, hidden - 1, 0))
			while (first < hidden)
				close_by_syscall(first++);
	if (next_closefrom)
		next_closefrom(first);
	else if (close_range_by_syscall(first, UINT_MAX, 0))
		for (long end = sysconf(_SC_OPEN_MAX); first < end; first++)
			close_by_syscall(first);
	if (has_entered)
		library->leave();
}

int dup2(int from, int to)
{
	return replace(from, to, 0, dup2_by_libc);
}

int dup3(int from, int to, int flags)
{
	return replace(from, to, flags, NEXT(dup3) ?: dup3_by_syscall);
}

/* Programs that support an older libc reach close_range through `syscall`. The hook has a C name of its
 * own and fixed arguments, so that it can end in a tail call: `clone` and `vfork` must find no frame. */
syscall_function hook_syscall __asm__("syscall");

long hook_syscall(long number, long a, long b, long c, long d, long e, long f)
{
	switch (number) {
	case SYS_close:
		return close_unless_hidden(a, close_by_syscall);
	case SYS_close_range:
		return close_range_but_hidden(a, b, c, close_range_by_syscall);
#ifdef SYS_dup2
	case SYS_dup2:
		return replace(a, b, 0, dup2_by_syscall);
#endif
	case SYS_dup3:
		return replace(a, b, c, dup3_by_syscall);
	case SYS_unshare:
		return SYSCALL(unshare, a & CLONE_FILES && keeps_sharing() ? a & ~CLONE_FILES : a, 0, 0);
	case SYS_capset:
		return after_capabilities_change(SYSCALL(capset, a, b, 0));
	case SYS_prctl:
		if ((int)a == PR_SET_KEEPCAPS || (int)a == PR_SET_SECUREBITS)
			return after_capabilities_change(next_syscall()(number, a, b, c, d, e, 0));
		break;
	}
	return next_syscall()(number, a, b, c, d, e, f);
}

int unshare(int flags)
{
	return hook_syscall(SYS_unshare, flags, 0, 0, 0, 0, 0);
}

int capset(void *header, const void *data)
{
	return hook_syscall(SYS_capset, (long)header, (long)data, 0, 0, 0, 0);
}

int hook_prctl(int option, long b, long c, long d, long e) __asm__("prctl");

int hook_prctl(int option, long b, long c, long d, long e)
{
	if (option == PR_SET_KEEPCAPS || option == PR_SET_SECUREBITS || !LOAD(next.prctl))
		return hook_syscall(SYS_prctl, option, b, c, d, e, 0);
	return ((int (*)(int, ...))LOAD(next.prctl))(option, b, c, d, e);
}

void softverbs_hooks_attach_descriptors(const struct descriptor_callbacks *callbacks)
{
	__atomic_store_n(&library, callbacks, __ATOMIC_RELEASE);
}
