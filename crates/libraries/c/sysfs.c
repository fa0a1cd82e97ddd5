/*
 * Hooks for libc's path functions. They redirect /sys/class/infiniband* and /dev/infiniband to a tree
 * of ordinary files, which the capi crate creates.
 *
 * Every process under `softverbs run` comes through here. For any other path a hook looks at the
 * string and jumps to the next definition: it takes no lock, allocates nothing, and leaves no
 * frame that a cancelled thread could not unwind. That, and the variadic `open`, is why this is C.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE

#include <alloca.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Creates the tree if it is missing, and stores its path. Returns the length, or a negative errno. */
ssize_t softverbs_internal_sysfs_root(char *buffer, size_t size);
/* Brings the tree's counter files up to date. */
void softverbs_internal_sysfs_count(void);

/* Which paths are ours */

/* If the first component of `path` begins with `name`, returns what follows that. */
static inline const char *after(const char *path, const char *name)
{
	if (!path || *path != '/')
		return NULL;
	while (*path == '/' || (path[0] == '.' && path[1] == '/'))
		path++;
	while (*name)
		if (*path++ != *name++)
			return NULL;
	return path;
}

__attribute__((cold, noinline))
static bool lacks_pci_bus(void)
{
	int saved = errno;
	bool lacks = syscall(SYS_faccessat, AT_FDCWD, "/sys/bus/pci", F_OK) && errno == ENOENT;

	errno = saved;
	return lacks;
}

/* Where there is no PCI bus, as under gVisor, the tree has an empty one. libpci would end perftest. */
static inline bool in_sys(const char *path)
{
	const char *below = after(path, "sys"), *pci = after(after(below, "bus"), "pci");

	return after(after(below, "class"), "infiniband") ||
	       (pci && (*pci == '/' || *pci == '\0') && lacks_pci_bus());
}

static inline bool in_dev(const char *path)
{
	const char *rest = after(after(path, "dev"), "infiniband");

	return rest && (*rest == '/' || *rest == '\0');
}

static inline bool is_ours(const char *path)
{
	return __builtin_expect(in_sys(path) || in_dev(path), 0);
}

/* Whether `path` names a port counter. Only the last component is compared, because the path may be
 * relative to a directory in the tree. */
static inline bool is_counter(const char *path)
{
	const char *slash = path ? strrchr(path, '/') : NULL;
	const char *name = slash ? slash + 1 : path;

	return name && name[0] == 'p' &&
	       (!strncmp(name, "port_xmit_", 10) || !strncmp(name, "port_rcv_", 9));
}

/* Redirecting paths */

static __thread bool inside;

/* Begins a call into the Rust code, and disables cancellation, which must not unwind Rust frames.
 * Returns false if the thread is in that code already, whose own file accesses also pass these hooks. */
static bool enter(int *cancel)
{
	if (inside)
		return false;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, cancel);
	return inside = true;
}

static void leave(int cancel)
{
	inside = false;
	pthread_setcancelstate(cancel, NULL);
}

/* Writes the location of `path` in the tree to `buffer` and returns that, or returns null with errno
 * set. */
__attribute__((cold, noinline))
static const char *redirect(const char *path, bool writes, char buffer[PATH_MAX])
{
	int saved = errno, cancel;
	ssize_t root = -ELOOP;

	if (enter(&cancel)) {
		root = softverbs_internal_sysfs_root(buffer, PATH_MAX);
		leave(cancel);
	}
	if (root < 0 || root + strlen(path) >= PATH_MAX) {
		errno = root < 0 ? -root : ENAMETOOLONG;
		return NULL;
	}
	strcpy(buffer + root, path);
	/* Only the device nodes take writes, even from root, and nothing can be created. */
	if (writes && (in_sys(path) || access(buffer, F_OK))) {
		errno = EACCES;
		return NULL;
	}
	errno = saved;
	return buffer;
}

__attribute__((cold, noinline))
static void update_counters(void)
{
	int saved = errno, cancel;

	if (enter(&cancel)) {
		softverbs_internal_sysfs_count();
		leave(cancel);
	}
	errno = saved;
}

/* The definitions that the hooks hide */

static void *find_next(const char *name)
{
	/* The `__xstat` family may be left only under the version that it first had. */
	static const char *const first_versions[] = { "GLIBC_2.2.5", "GLIBC_2.4", "GLIBC_2.17" };
	int saved = errno;
	void *next = dlsym(RTLD_NEXT, name);

	if (next && strcmp(name, "realpath")) {
		errno = saved;
		return next;
	}
	/* Before glibc 2.36, RTLD_NEXT finds a symbol's oldest version, and the oldest `realpath` cannot
	 * allocate its result. */
	if (next && next == dlvsym(RTLD_NEXT, name, "GLIBC_2.2.5"))
		next = dlvsym(RTLD_NEXT, name, "GLIBC_2.3") ?: next;
	if (!next) {
		/* libc comes before us if we were not preloaded. */
		void *libc = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);

		next = libc ? dlsym(libc, name) : NULL;
		for (int i = 0; libc && !next && i < 3; i++)
			next = dlvsym(libc, name, first_versions[i]);
	}
	/* A successful look-up clears the error that our failed ones would leave for the program.
	 * `dlerror` would too, but it allocates, and corrupts the heap if the program's wrapper of
	 * `realloc` then calls `dlsym`. */
	(void)!dlsym(RTLD_DEFAULT, "getpid");
	errno = saved;
	return next;
}

/*
 * Defines `next_NAME()`, and begins the hook. The constructor makes the look-up before a signal
 * handler can need it; another library's constructor may still come first.
 *
 * A hook has a C name of its own, because libc declares its paths `nonnull` and the compiler would
 * drop our checks.
 */
#define DEFINE(type, name, parameters)                                                  \
	static void *next_##name(void)                                                  \
	{                                                                               \
		static void *found;                                                     \
		void *next = __atomic_load_n(&found, __ATOMIC_RELAXED);                 \
		if (__builtin_expect(!next, 0))                                         \
			__atomic_store_n(&found, next = find_next(#name), __ATOMIC_RELAXED); \
		return next;                                                            \
	}                                                                               \
	__attribute__((constructor)) static void prepare_##name(void)                   \
	{                                                                               \
		next_##name();                                                          \
	}                                                                               \
	__attribute__((visibility("default"))) type hook_##name parameters __asm__(#name); \
	type hook_##name parameters

/* Ends a hook: calls the next definition. */
#define RETURN_NEXT(name, failure, arguments)                                           \
	__typeof__(&hook_##name) next = next_##name();                                  \
	if (!next) {                                                                    \
		errno = ENOSYS;                                                         \
		return failure;                                                         \
	}                                                                               \
	return next arguments

/* Points `path` into the tree if it is ours. Only then is the stack asked for a buffer. */
#define REDIRECT(writes, failure)                                                       \
	if (is_ours(path) && !(path = redirect(path, writes, alloca(PATH_MAX))))        \
		return failure

#define BEFORE_OPEN(writes, failure)                                                    \
	if (is_counter(path) && !(writes))                                              \
		update_counters();                                                      \
	REDIRECT(writes, failure)

#define HOOK(type, failure, name, parameters, arguments)                                \
	DEFINE(type, name, parameters)                                                  \
	{                                                                               \
		REDIRECT(false, failure);                                               \
		RETURN_NEXT(name, failure, arguments);                                  \
	}

/* Hooks `NAME` and `NAME64`. */
#define BOTH(hook, type, failure, name, parameters, arguments)                          \
	hook(type, failure, name, parameters, arguments)                                \
	hook(type, failure, name##64, parameters, arguments)

/* Opening */

static inline bool flags_write(int flags)
{
	return flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC);
}

static inline bool mode_writes(const char *mode)
{
	return mode && (mode[0] != 'r' || strchr(mode, '+'));
}

#define HOOK_OPEN(type, failure, name, parameters, arguments)                           \
	DEFINE(type, name, parameters)                                                  \
	{                                                                               \
		mode_t mode = 0;                                                        \
		if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {            \
			va_list rest;                                                   \
			va_start(rest, flags);                                          \
			mode = va_arg(rest, mode_t);                                    \
			va_end(rest);                                                   \
		}                                                                       \
		BEFORE_OPEN(flags_write(flags), failure);                               \
		RETURN_NEXT(name, failure, arguments);                                  \
	}

#define HOOK_FORTIFIED_OPEN(name, parameters, arguments)                                \
	DEFINE(int, name, parameters)                                                   \
	{                                                                               \
		BEFORE_OPEN(flags_write(flags), -1);                                    \
		RETURN_NEXT(name, -1, arguments);                                       \
	}

#define HOOK_FOPEN(type, failure, name, parameters, arguments)                          \
	DEFINE(type, name, parameters)                                                  \
	{                                                                               \
		BEFORE_OPEN(mode_writes(mode), failure);                                \
		RETURN_NEXT(name, failure, arguments);                                  \
	}

BOTH(HOOK_OPEN, int, -1, open, (const char *path, int flags, ...), (path, flags, mode))
BOTH(HOOK_OPEN, int, -1, openat, (int at, const char *path, int flags, ...),
     (at, path, flags, mode))
HOOK_FORTIFIED_OPEN(__open_2, (const char *path, int flags), (path, flags))
HOOK_FORTIFIED_OPEN(__open64_2, (const char *path, int flags), (path, flags))
HOOK_FORTIFIED_OPEN(__openat_2, (int at, const char *path, int flags), (at, path, flags))
HOOK_FORTIFIED_OPEN(__openat64_2, (int at, const char *path, int flags), (at, path, flags))
BOTH(HOOK_FOPEN, void *, NULL, fopen, (const char *path, const char *mode), (path, mode))
BOTH(HOOK_FOPEN, void *, NULL, freopen, (const char *path, const char *mode, void *file),
     (path, mode, file))

/* Querying */

BOTH(HOOK, int, -1, __xstat, (int abi, const char *path, void *out), (abi, path, out))
BOTH(HOOK, int, -1, __lxstat, (int abi, const char *path, void *out), (abi, path, out))
BOTH(HOOK, int, -1, __fxstatat, (int abi, int at, const char *path, void *out, int flags),
     (abi, at, path, out, flags))

/*
 * Before glibc 2.33 there are only the three above, which take a version of `struct stat`. Both
 * kinds are hooked whatever we are built against, since we may run on either.
 */
#ifdef __x86_64__
#define STAT_ABI 1
#else
#define STAT_ABI 0
#endif

#define HOOK_STAT(name, older, parameters, ...)                                         \
	DEFINE(int, name, parameters)                                                   \
	{                                                                               \
		if (!next_##name())                                                     \
			return hook_##older(STAT_ABI, __VA_ARGS__);                     \
		REDIRECT(false, -1);                                                    \
		RETURN_NEXT(name, -1, (__VA_ARGS__));                                   \
	}

HOOK_STAT(stat, __xstat, (const char *path, void *out), path, out)
HOOK_STAT(stat64, __xstat64, (const char *path, void *out), path, out)
HOOK_STAT(lstat, __lxstat, (const char *path, void *out), path, out)
HOOK_STAT(lstat64, __lxstat64, (const char *path, void *out), path, out)
HOOK_STAT(fstatat, __fxstatat, (int at, const char *path, void *out, int flags), at, path, out, flags)
HOOK_STAT(fstatat64, __fxstatat64, (int at, const char *path, void *out, int flags),
	  at, path, out, flags)
HOOK(int, -1, statx, (int at, const char *path, int flags, unsigned mask, void *out),
     (at, path, flags, mask, out))
BOTH(HOOK, int, -1, statfs, (const char *path, void *out), (path, out))
BOTH(HOOK, int, -1, statvfs, (const char *path, void *out), (path, out))

HOOK(int, -1, access, (const char *path, int mode), (path, mode))
HOOK(int, -1, eaccess, (const char *path, int mode), (path, mode))
HOOK(int, -1, euidaccess, (const char *path, int mode), (path, mode))
HOOK(int, -1, faccessat, (int at, const char *path, int mode, int flags), (at, path, mode, flags))

/* `ls -l` complains without these. */
HOOK(ssize_t, -1, getxattr, (const char *path, const char *name, void *out, size_t size),
     (path, name, out, size))
HOOK(ssize_t, -1, lgetxattr, (const char *path, const char *name, void *out, size_t size),
     (path, name, out, size))
HOOK(ssize_t, -1, listxattr, (const char *path, char *out, size_t size), (path, out, size))
HOOK(ssize_t, -1, llistxattr, (const char *path, char *out, size_t size), (path, out, size))

/* Resolving. The answers are real paths inside the tree, which need no hook to be followed. */

HOOK(int, -1, chdir, (const char *path), (path))
HOOK(char *, NULL, realpath, (const char *path, char *out), (path, out))
HOOK(char *, NULL, __realpath_chk, (const char *path, char *out, size_t room), (path, out, room))
HOOK(char *, NULL, canonicalize_file_name, (const char *path), (path))
HOOK(ssize_t, -1, readlink, (const char *path, char *out, size_t size), (path, out, size))
HOOK(ssize_t, -1, __readlink_chk, (const char *path, char *out, size_t size, size_t room),
     (path, out, size, room))
HOOK(ssize_t, -1, readlinkat, (int at, const char *path, char *out, size_t size),
     (at, path, out, size))
HOOK(ssize_t, -1, __readlinkat_chk, (int at, const char *path, char *out, size_t size, size_t room),
     (at, path, out, size, room))

/* Listing. Inside libc these call one another directly, so each needs its own hook. */

HOOK(DIR *, NULL, opendir, (const char *path), (path))
BOTH(HOOK, int, -1, scandir, (const char *path, void *out, void *filter, void *order),
     (path, out, filter, order))
BOTH(HOOK, int, -1, scandirat, (int at, const char *path, void *out, void *filter, void *order),
     (at, path, out, filter, order))
BOTH(HOOK, int, -1, ftw, (const char *path, void *visit, int fds), (path, visit, fds))
BOTH(HOOK, int, -1, nftw, (const char *path, void *visit, int fds, int flags),
     (path, visit, fds, flags))

static void *glob_opendir(const char *path)
{
	return hook_opendir(path);
}

static struct dirent *glob_readdir(void *directory)
{
	return readdir(directory);
}

static void glob_closedir(void *directory)
{
	closedir(directory);
}

/* Has `glob` walk through the hooks, so that its matches begin as the pattern does. */
#define HOOK_GLOB(type, failure, name, parameters, arguments)                           \
	DEFINE(type, name, parameters)                                                  \
	{                                                                               \
		if (is_ours(pattern) && out && !(flags & GLOB_ALTDIRFUNC)) {            \
			out->gl_opendir = glob_opendir;                                 \
			out->gl_readdir = glob_readdir;                                 \
			out->gl_closedir = glob_closedir;                               \
			out->gl_stat = stat;                                            \
			out->gl_lstat = lstat;                                          \
			flags |= GLOB_ALTDIRFUNC;                                       \
		}                                                                       \
		RETURN_NEXT(name, failure, arguments);                                  \
	}

BOTH(HOOK_GLOB, int, GLOB_NOSYS, glob, (const char *pattern, int flags, void *failed, glob_t *out),
     (pattern, flags, failed, out))
