/* A relative path in SOFTVERBS_PROFILE means the directory that the program starts in. It is made
 * absolute as the library loads, since the program or its children may go elsewhere before their first
 * verbs call. The entry is replaced in place: a shell reads the array itself, and has its own setenv. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#define NAME "SOFTVERBS_PROFILE="

__attribute__((constructor)) static void anchor_profile(void)
{
	static char anchored[sizeof NAME + PATH_MAX];
	const size_t name = strlen(NAME);
	char **entry = environ;
	int saved = errno;

	while (entry && *entry && strncmp(*entry, NAME, name))
		entry++;
	const char *path = entry && *entry ? *entry + name : "";
	/* A value is a path if it has a slash or a dot, as in `Profile::is_path`. */
	if (*path == '/' || !strpbrk(path, "/."))
		return;
	memcpy(anchored, NAME, name);
	if (getcwd(anchored + name, PATH_MAX) && strlen(anchored) + 1 + strlen(path) < sizeof anchored)
		*entry = strcat(strcat(anchored, "/"), path);
	errno = saved;
}
