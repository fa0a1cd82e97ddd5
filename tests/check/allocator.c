/* An allocator that, like tcmalloc, defines glibc's inner names too, and gives pages back with its
 * lock held. Each block is a mapping, after a page that holds its size. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t *header(void *block) { return (size_t *)((char *)block - getpagesize()); }

void *malloc(size_t size)
{
	pthread_mutex_lock(&lock);
	size_t *start = mmap(NULL, getpagesize() + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	pthread_mutex_unlock(&lock);
	if (start == MAP_FAILED)
		return NULL;
	*start = size;
	return (char *)start + getpagesize();
}

void free(void *block)
{
	pthread_mutex_lock(&lock);
	if (block)
		munmap(header(block), getpagesize() + *header(block));
	pthread_mutex_unlock(&lock);
}

void *realloc(void *block, size_t size)
{
	void *moved = malloc(size);
	if (moved && block) {
		memcpy(moved, block, size < *header(block) ? size : *header(block));
		free(block);
	}
	return moved;
}

void *calloc(size_t count, size_t size) { return reallocarray(NULL, count, size); }
int posix_memalign(void **block, size_t alignment, size_t size) { return (*block = malloc(size)) ? 0 : ENOMEM; }
void *__libc_memalign(size_t alignment, size_t size) { return malloc(size); }
void __libc_free(void *block) { free(block); }
