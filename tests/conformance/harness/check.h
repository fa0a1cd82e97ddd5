/* Assertions, deadlines and payloads. A failed check prints the calls that led to it, and ends the case. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KiB 1024
#define MiB (1024 * KiB)
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Seconds to wait for what must happen. Only a failing case waits this long. */
#define PATIENCE 30
/* Milliseconds to watch for what must not happen. */
#define QUIET_MS 25

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Ends a case for which this machine lacks something. It is reported as ignored, not as passed. */
_Noreturn void cannot_run(const char *reason);
/* The exit status of such a case, as in Automake. */
#define CANNOT_RUN 77
/* Says where this thread is in a case of many rounds, for a failure to print. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define CHECK(condition) ((condition) ? (void)0 : fail("not true: %s", #condition))

#define EQUAL(actual, expected) ({ \
	long long saw_ = (actual), wanted_ = (expected); \
	if (saw_ != wanted_) \
		fail("%s is %lld, not %s (%lld)", #actual, saw_, #expected, wanted_); \
})

#define OK(call) ({ \
	long long result_ = (call); \
	if (result_) \
		fail("%s returned %lld (errno: %s)", #call, result_, strerror(errno)); \
})

/* The object that a call returns, which must not be null. */
#define MADE(call) ({ \
	__auto_type made_ = (call); \
	if (!made_) \
		fail("%s failed: %s", #call, strerror(errno)); \
	made_; \
})

/* The call returns null, and sets errno to `code`. */
#define REFUSED(call, code) ({ \
	errno = 0; \
	if ((call) || errno != (code)) \
		fail("%s was not refused with %s (errno: %s)", #call, #code, strerror(errno)); \
})

/* Waits for a condition: spins at first, and then sleeps between checks. */
#define UNTIL(condition) ({ \
	double deadline_ = now() + PATIENCE; \
	for (int tries_ = 0; !(condition); tries_++) { \
		if (now() > deadline_) \
			fail("never became true: %s", #condition); \
		if (tries_ > 50) \
			usleep(50); \
	} \
})

double now(void);
void pause_ms(int ms);
bool readable(int fd, int ms);
pthread_t start_thread(void *(*run)(void *), void *argument);
void *join_thread(pthread_t thread);
/* Waits until the device's thread has nothing to do, and so holds no lock. */
void until_the_device_sleeps(void);
/* Waits for a child process, which must exit with 0. */
void exits_cleanly(pid_t child);

/* Fresh pages of zeros. */
uint8_t *pages(size_t size);
/* Protects pages by the bare system call, so that a region's copy faults on them. */
#define UNSEEN_MPROTECT(start, length, protection) syscall(SYS_mprotect, start, (size_t)(length), protection)
/* Writes the payload that `seed` stands for. None of its bytes is zero, and it does not repeat. */
void fill(void *buffer, size_t length, uint64_t seed);
/* Checks for that payload. */
void holds(const void *buffer, size_t length, uint64_t seed);
/* Checks for zeros. */
void untouched(const void *buffer, size_t length);
/* Reads a byte that a peer may be writing. */
uint8_t peek(const uint8_t *byte);

/* A key of pkeys(7), under which this thread has all rights. The case cannot run on a CPU that has none. */
int new_protection_key(void);

/* From now on, seccomp takes `action` when this thread makes one of the two system calls. */
void filter_system_calls(unsigned one, unsigned other, unsigned action);

/* From now on, when this thread is about to write to a peer's memory, it calls `busy` instead, and
 * the request is retried later. The thread holds the request's locks meanwhile. */
void instead_of_copying(void (*busy)(void));
