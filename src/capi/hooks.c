/* Tells the checker when pages leave their addresses. It is an object of its own, so that a program
 * that is not checked keeps its own munmap and free. The other half is in checker.rs. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MREMAP_DONTUNMAP /* The headers may be older than the kernel that we run on. */
#define MREMAP_DONTUNMAP 4
#endif

enum how { UNMAPPED, MAPPED_OVER, REMAPPED, DISCARDED, FREED, REALLOCATED };

struct checker {
	/* Grows with each registration. Another thread may map and register the same addresses before
	 * we have spoken, so each notice says what this was before the call. */
	const uint64_t *epoch;
	/* Whether the range has registered pages of a shared mapping. */
	bool (*is_shared)(uintptr_t start, uintptr_t end);
	void (*departed)(uintptr_t start, uintptr_t end, enum how how, uint64_t epoch, bool was_shared);
	void (*mapped_shared)(uintptr_t start, uintptr_t end);
};

static const struct checker *checker;
static bool is_glibc_allocator;

void softverbs_hooks_attach(const struct checker *attached)
{
	Dl_info next_free;
	is_glibc_allocator = dladdr(dlsym(RTLD_NEXT, "free"), &next_free) && strstr(next_free.dli_fname, "/libc.so.6");
	__atomic_store_n(&checker, attached, __ATOMIC_RELEASE);
}

/* The definitions that ours hide. dlsym may itself free or map, so a lookup must not recurse. */
static __thread bool is_looking_up __attribute__((tls_model("initial-exec")));

static void *look_up(void **next, const char *name)
{
	void *found = __atomic_load_n(next, __ATOMIC_RELAXED);
	if (!found && !is_looking_up) {
		is_looking_up = true;
		found = dlsym(RTLD_NEXT, name);
		__atomic_store_n(next, found, __ATOMIC_RELAXED);
		is_looking_up = false;
	}
	return found;
}

static struct { void *free, *madvise, *malloc_trim, *mmap, *mremap, *munmap, *realloc; } hidden;

#define NEXT(name) ((__typeof__(name) *)look_up(&hidden.name, #name))
#define CALL_NEXT(name, ...) ({ \
	__typeof__(name) *next_##name = NEXT(name); \
	next_##name ? next_##name(__VA_ARGS__) : (__typeof__(name(__VA_ARGS__)))syscall(SYS_##name, __VA_ARGS__); \
})

/* A later look-up would clear the program's `dlerror`, or free its message while that is being made.
 * Another library's constructor may still come first. */
__attribute__((constructor)) static void look_up_all(void)
{
	(void)NEXT(free), (void)NEXT(realloc), (void)NEXT(malloc_trim);
	(void)NEXT(mmap), (void)NEXT(mremap), (void)NEXT(munmap), (void)NEXT(madvise);
}

/* What must be known before a call that may take pages away. */
struct before {
	const struct checker *checker;
	uint64_t epoch;
	bool is_shared;
};

static uintptr_t page_end(uintptr_t address)
{
	uintptr_t page = getpagesize();
	return (address + page - 1) & -page;
}

static struct before before(const void *start, size_t length)
{
	struct before state = { .checker = __atomic_load_n(&checker, __ATOMIC_ACQUIRE) };
	if (state.checker) {
		state.epoch = __atomic_load_n(state.checker->epoch, __ATOMIC_ACQUIRE);
		state.is_shared = length && state.checker->is_shared((uintptr_t)start, page_end((uintptr_t)start + length));
	}
	return state;
}

/* Reports the whole pages from `start` on. */
static void departed(struct before state, uintptr_t start, uintptr_t end, enum how how)
{
	if (state.checker && start < end && page_end(start) < page_end(end))
		state.checker->departed(page_end(start), page_end(end), how, state.epoch, state.is_shared);
}

int munmap(void *start, size_t length)
{
	struct before state = before(start, length);
	int failed = CALL_NEXT(munmap, start, length);
	if (!failed)
		departed(state, (uintptr_t)start, (uintptr_t)start + length, UNMAPPED);
	return failed;
}

void *mmap(void *wanted, size_t length, int protection, int flags, int fd, off_t offset)
{
	bool replaces = flags & MAP_FIXED;
	struct before state = before(wanted, replaces ? length : 0);
	void *mapped = CALL_NEXT(mmap, wanted, length, protection, flags, fd, offset);
	uintptr_t start = (uintptr_t)mapped;
	if (mapped != MAP_FAILED && replaces)
		departed(state, start, start + length, MAPPED_OVER);
	if (mapped != MAP_FAILED && flags & MAP_SHARED && state.checker)
		state.checker->mapped_shared(start, page_end(start + length));
	return mapped;
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

/* Reports what is left behind when the pages from `old` to `end` now lie from `new` to `new_end`. */
static void moved(struct before state, uintptr_t old, uintptr_t end, uintptr_t new, uintptr_t new_end, enum how how)
{
	departed(state, new == old ? new_end : old, end, how);
}

void *mremap(void *old, size_t length, size_t new_length, int flags, ...)
{
	va_list arguments;
	va_start(arguments, flags);
	void *wanted = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(arguments, void *) : NULL;
	va_end(arguments);
	struct before source = before(old, length), target = before(wanted, flags & MREMAP_FIXED ? new_length : 0);
	void *mapped = CALL_NEXT(mremap, old, length, new_length, flags, wanted);
	uintptr_t start = (uintptr_t)mapped;
	if (mapped != MAP_FAILED)
		moved(source, (uintptr_t)old, (uintptr_t)old + length, start, start + new_length, REMAPPED);
	if (mapped != MAP_FAILED && flags & MREMAP_FIXED)
		departed(target, start, start + new_length, MAPPED_OVER);
	return mapped;
}

int madvise(void *start, size_t length, int advice)
{
	/* MADV_FREE is not among them: the kernel does not reclaim a page that an adapter has pinned. */
	bool discards = advice == MADV_DONTNEED || advice == MADV_REMOVE;
	/* A shared mapping finds the same pages again, unless they are removed from their file. */
	struct before state = before(start, advice == MADV_DONTNEED ? length : 0);
	int failed = CALL_NEXT(madvise, start, length, advice);
	if (!failed && discards && !state.is_shared)
		departed(state, (uintptr_t)start, (uintptr_t)start + length, DISCARDED);
	return failed;
}

/* glibc's allocator makes its system calls where no hook sees them. It gives pages back by unmapping
 * a block that has a mapping of its own, and by lowering the break. Other allocators call the
 * functions above. */

struct block {
	struct before state;
	uintptr_t start, end, heap_end;
};

static struct block block_of(void *pointer)
{
	enum { IS_MAPPED = 2, FLAGS = 7 };
	struct block block = { .state = before(NULL, 0) };
	if (!block.state.checker || !is_glibc_allocator)
		return (struct block){ 0 };
	block.heap_end = (uintptr_t)sbrk(0);
	/* The two words before a block are its distance from the start of its mapping, and its size. */
	const size_t *header = (const size_t *)((uintptr_t)pointer - 2 * sizeof(size_t));
	if (pointer && header[1] & IS_MAPPED) {
		block.start = (uintptr_t)header - header[0];
		block.end = (uintptr_t)header + (header[1] & ~(size_t)FLAGS);
	}
	return block;
}

static void trimmed(struct block block, enum how how)
{
	if (block.heap_end)
		departed(block.state, (uintptr_t)sbrk(0), block.heap_end, how);
}

void free(void *pointer)
{
	__typeof__(free) *next_free = NEXT(free);
	if (!pointer || !next_free)
		return;
	struct block block = block_of(pointer);
	next_free(pointer);
	departed(block.state, block.start, block.end, FREED);
	trimmed(block, FREED);
}

void *realloc(void *pointer, size_t size)
{
	__typeof__(realloc) *next_realloc = NEXT(realloc);
	if (!next_realloc)
		return errno = ENOMEM, NULL;
	struct block old = block_of(pointer);
	void *result = next_realloc(pointer, size);
	if (old.end && (result || !size)) {
		struct block new = block_of(result);
		moved(old.state, old.start, old.end, new.start, new.end, REALLOCATED);
	}
	trimmed(old, REALLOCATED);
	return result;
}

int malloc_trim(size_t pad)
{
	struct block heap = block_of(NULL);
	int released = NEXT(malloc_trim)(pad);
	trimmed(heap, FREED);
	return released;
}
