/* Prints the file that each name of the RDMA libraries leads to. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>

int main(void)
{
	const char *names[] = { "libibverbs.so.1", "librdmacm.so.1", "libibverbs.so", "librdmacm.so" };

	for (int i = 0; i < 4; i++) {
		struct link_map *map;
		void *library = dlopen(names[i], RTLD_NOW);

		if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map)) {
			fprintf(stderr, "%s\n", dlerror());
			return 1;
		}
		puts(map->l_name);
	}
	return 0;
}
