/* The first call of each hooked function must leave the loader's last error to the program. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

int main(void)
{
	if (dlerror() || dlopen("/no/such/library.so", RTLD_NOW))
		return 1;
	void *volatile block = malloc(1);
	free(realloc(block, 4096));
	malloc_trim(0);
	void *pages = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	pages = mremap(pages, 1, 2, 0);
	madvise(pages, 1, MADV_DONTNEED);
	munmap(pages, 1);
	puts(dlerror() ?: "no error");
}
