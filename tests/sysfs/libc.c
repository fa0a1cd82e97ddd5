/* Each of libc's path functions finds the device, and behaves as ever on other paths. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CLASS "/sys/class/infiniband"
#define DEVICE CLASS "/softverbs0"
#define STATE DEVICE "/ports/1/state"
#define UVERBS "/dev/infiniband/uverbs0"
#define FAILS(call, error) (errno = 0, assert((call) && errno == (error)))

/* Hides a value from the compiler, so that a fortified build calls the checking functions. */
static volatile int read_only = O_RDONLY;
static const char *volatile null;

static void holds_state(int fd)
{
	char text[32] = "";

	assert(read(fd, text, sizeof(text) - 1) > 0 && !strcmp(text, "4: ACTIVE\n"));
	assert(!close(fd));
}

static void opening(void)
{
	FILE *file = fopen(STATE, "re");
	int directory = open(DEVICE, O_RDONLY | O_DIRECTORY);

	assert(file);
	holds_state(dup(fileno(file)));
	holds_state(dup(fileno(freopen(STATE, "r", file))));
	holds_state(open(STATE, read_only));
	holds_state(openat(AT_FDCWD, STATE, read_only));
	holds_state(openat(directory, "ports/1/state", O_RDONLY));
	holds_state(open("//sys/./class//infiniband/softverbs0/ports/1/../1/state", O_RDONLY));
	assert(open(UVERBS, O_RDWR) >= 0);

	FAILS(open(STATE, O_WRONLY) < 0, EACCES);
	FAILS(!fopen(STATE, "r+"), EACCES);
	FAILS(!fopen("/dev/infiniband/new", "w"), EACCES);
	FAILS(open(CLASS "/mlx5_0", O_RDONLY) < 0, ENOENT);
}

static void looking(void)
{
	int (*xstat)(int, const char *, struct stat *) = dlsym(RTLD_DEFAULT, "__xstat");
	struct statx extended;
	struct stat status;
	char path[PATH_MAX + 100] = CLASS;

	errno = EDOM;
	assert(!stat(UVERBS, &status) && S_ISCHR(status.st_mode) && errno == EDOM);
	assert(!lstat(DEVICE, &status) && S_ISLNK(status.st_mode));
	assert(!fstatat(AT_FDCWD, STATE, &status, 0) && S_ISREG(status.st_mode));
	assert(!xstat(0, CLASS, &status) && S_ISDIR(status.st_mode));
	assert(!statx(AT_FDCWD, CLASS, 0, STATX_TYPE, &extended) && S_ISDIR(extended.stx_mode));
	assert(!access(UVERBS, R_OK | W_OK) && !faccessat(AT_FDCWD, STATE, R_OK, 0));

	memset(path + strlen(CLASS), '/', PATH_MAX);
	FAILS(stat(path, &status), ENAMETOOLONG);
}

static void resolving(void)
{
	char pci[PATH_MAX], link[PATH_MAX] = "", *above = realpath(DEVICE "/../..", NULL);
	unsigned part;
	int length = 0;

	assert(realpath(DEVICE "/device", pci) && above && !strcmp(pci, above));
	sscanf(basename(pci), "%4x:%2x:%2x.%1x%n", &part, &part, &part, &part, &length);
	assert(length == 12 && strlen(basename(pci)) == 12);
	assert(readlink(DEVICE "/device", link, sizeof(link) - 1) > 0);
	assert(!strcmp(basename(link), basename(pci)));
	assert(!access(strcat(pci, "/numa_node"), R_OK));
}

static int is_state(const char *path, const struct stat *status, int type, struct FTW *at)
{
	return !strcmp(path + at->base, "state");
}

static void listing(void)
{
	struct dirent **names;
	glob_t found;

	assert(scandir(CLASS, &names, NULL, alphasort) == 3);
	assert(!strcmp(names[2]->d_name, "softverbs0"));
	assert(!closedir(opendir("/dev/infiniband")));
	assert(!glob(CLASS "/*/ports/*/state", 0, NULL, &found));
	assert(found.gl_pathc == 1 && !strcmp(found.gl_pathv[0], STATE));
	assert(nftw(DEVICE "/ports", is_state, 8, FTW_PHYS) == 1);
}

static void *wait_in_open(void *fifo)
{
	/* With a cancellation pending, redirecting the path must not act on it. */
	pthread_cancel(pthread_self());
	access(STATE, R_OK);
	open(fifo, O_RDONLY);
	abort();
}

static void other_paths(void)
{
	struct stat status;
	pthread_t thread;
	void *result;

	umask(0);
	assert(!fstat(open("made", O_CREAT | O_WRONLY, 0642), &status));
	assert((status.st_mode & 0777) == 0642);
	assert(!fstat(openat(AT_FDCWD, "made too", O_CREAT | O_WRONLY, 0604), &status));
	assert((status.st_mode & 0777) == 0604);
	FAILS(open(null, O_RDONLY) < 0, EFAULT);
	FAILS(stat(null, &status), EFAULT);
	FAILS(stat("", &status), ENOENT);
	FAILS(open("/dev/infinibandits/new", O_CREAT | O_WRONLY, 0600) < 0, ENOENT);

	assert(!mkfifo("fifo", 0600) && !pthread_create(&thread, NULL, wait_in_open, "fifo"));
	assert(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

int main(void)
{
	assert(!dlerror());
	opening();
	looking();
	resolving();
	listing();
	other_paths();
	return 0;
}
