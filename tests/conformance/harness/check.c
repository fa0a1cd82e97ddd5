#include "check.h"
#include "sides.h"

#include <execinfo.h>
#include <glob.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>

extern char __executable_start, etext;

/* Prints the source line of each of this program's frames. */
static void print_calls(void)
{
	void *frames[16];
	char program[PATH_MAX] = "", addresses[COUNT(frames)][20];
	char *command[COUNT(frames) + 4] = { "addr2line", "-fpse", program };
	int count = backtrace(frames, COUNT(frames)), words = 3;

	for (int i = 2; i < count; i++) {
		char *call = (char *)frames[i] - 1;
		if (call < &__executable_start || call >= &etext)
			continue;
		sprintf(addresses[i], "%tx", call - &__executable_start);
		command[words++] = addresses[i];
	}
	if (words == 3 || readlink("/proc/self/exe", program, sizeof program - 1) < 0)
		return;
	pid_t child = _Fork();
	if (!child) {
		execvp(command[0], command);
		_exit(1);
	}
	waitpid(child, NULL, 0);
}

static __thread char noted[200];

void note(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(noted, sizeof noted, format, arguments);
	va_end(arguments);
}

/* Failures go to stdout, because some cases capture stderr. */
void fail(const char *format, ...)
{
	char text[1024];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	dprintf(STDOUT_FILENO, "side %d: %s%s%s\n", side, noted, *noted ? ": " : "", text);
	print_calls();
	_exit(1);
}

void cannot_run(const char *reason)
{
	dprintf(STDOUT_FILENO, "%s\n", reason);
	_exit(CANNOT_RUN);
}

double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

void pause_ms(int ms)
{
	usleep(ms * 1000);
}

bool readable(int fd, int ms)
{
	return TEMP_FAILURE_RETRY(poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, ms)) == 1;
}

pthread_t start_thread(void *(*run)(void *), void *argument)
{
	pthread_t thread;
	OK(pthread_create(&thread, NULL, run, argument));
	return thread;
}

void *join_thread(pthread_t thread)
{
	void *result;
	UNTIL(pthread_tryjoin_np(thread, &result) == 0);
	return result;
}

static bool device_sleeps(void)
{
	bool sleeps = false;
	glob_t threads;

	OK(glob("/proc/self/task/*/stat", 0, NULL, &threads));
	for (size_t i = 0; i < threads.gl_pathc; i++) {
		char line[64] = "";
		int file = open(threads.gl_pathv[i], O_RDONLY);
		sleeps |= read(file, line, sizeof line - 1) > 0 && strstr(line, "(softverbs) S");
		close(file);
	}
	globfree(&threads);
	return sleeps;
}

void until_the_device_sleeps(void)
{
	/* The thread also sleeps briefly in the middle of its work. */
	int looks = 0;
	UNTIL((pause_ms(3), looks = device_sleeps() ? looks + 1 : 0) == 10);
}

void exits_cleanly(pid_t child)
{
	int status;
	UNTIL(waitpid(child, &status, WNOHANG) == child);
	EQUAL(status, 0);
}

uint8_t *pages(size_t size)
{
	void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(start != MAP_FAILED);
	return start;
}

/* The eight bytes of a payload that begin at `offset`. */
#define PAYLOAD(seed, offset) ({ \
	uint64_t mixed_ = (((seed) << 32) + (offset) + 1) * 0x9e3779b97f4a7c15; \
	(mixed_ ^ mixed_ >> 32) | 0x8080808080808080; \
})

void fill(void *buffer, size_t length, uint64_t seed)
{
	for (size_t at = 0; at < length; at += 8) {
		uint64_t word = PAYLOAD(seed, at);
		if (length - at >= 8)
			memcpy((char *)buffer + at, &word, 8);
		else
			memcpy((char *)buffer + at, &word, length - at);
	}
}

void holds(const void *buffer, size_t length, uint64_t seed)
{
	for (size_t at = 0; at < length; at += 8) {
		uint64_t word = PAYLOAD(seed, at), seen = word;
		if (length - at >= 8)
			memcpy(&seen, (const char *)buffer + at, 8);
		else
			memcpy(&seen, (const char *)buffer + at, length - at);
		if (seen != word)
			fail("at byte %zu of %zu, payload %lu is %016lx, not %016lx", at, length, seed, seen, word);
	}
}

void untouched(const void *buffer, size_t length)
{
	const uint8_t *bytes = buffer;
	if (!length || (!bytes[0] && !memcmp(bytes, bytes + 1, length - 1)))
		return;
	size_t at = 0;
	while (at < length && !bytes[at])
		at++;
	fail("byte %zu of %zu was written", at, length);
}

uint8_t peek(const uint8_t *byte)
{
	return __atomic_load_n(byte, __ATOMIC_ACQUIRE);
}

int new_protection_key(void)
{
	int key = pkey_alloc(0, 0);

	if (key < 0)
		cannot_run("there are no protection keys");
	return key;
}

static void (*in_place_of_a_copy)(void);

static void interrupt_the_copy(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info;
	in_place_of_a_copy();
#ifdef __x86_64__
	((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] = -EINVAL;
#else
	((ucontext_t *)context)->uc_mcontext.regs[0] = -EINVAL;
#endif
}

void filter_system_calls(unsigned one, unsigned other, unsigned action)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, one, 2, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, other, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, action),
	};
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ COUNT(rules), rules }));
}

void instead_of_copying(void (*busy)(void))
{
	in_place_of_a_copy = busy;
	OK(sigaction(SIGSYS, &(struct sigaction){ .sa_sigaction = interrupt_the_copy, .sa_flags = SA_SIGINFO }, NULL));
	filter_system_calls(SYS_process_vm_writev, SYS_pwritev, SECCOMP_RET_TRAP);
}
