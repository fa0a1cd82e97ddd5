/* Hooks for the calls that unmap, move, discard or protect pages, so that regions can keep theirs. The
 * hooks are a library of their own, which comes before any allocator in LD_PRELOAD. They call the page
 * map of the os crate, through hooks.rs in the capi crate. */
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
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "next.h"

/* The headers may be older than the kernel that we run on. */
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#ifndef MAP_FIXED_NOREPLACE
#define MAP_FIXED_NOREPLACE 0x100000
#endif
#ifndef MADV_FREE
#define MADV_FREE 8
#endif
#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED 24
#endif
#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102
#endif
int pkey_mprotect(void *start, size_t length, int protection, int key);

/* These mirror `UnmapCause`, `PageEffect` and `CallOutcome` in Rust. */
enum how { UNMAPPED, MAPPED_OVER, REMAPPED, DISCARDED, FREED, REALLOCATED };
enum effect { UNMAP, DISCARD, REMOVE };
struct outcome {
	bool has_failed;
	enum how how;
	uintptr_t moved_by, lost_from;
};
#define NOTHING_LOST UINTPTR_MAX

/* The page map's record of one call, a `MappingChange`. It is null while the call affects no region. */
struct change;

/* The library's callbacks. Each preserves errno, and takes page-aligned addresses. */
struct memory_callbacks {
	struct change *(*retain)(struct change *, uintptr_t start, uintptr_t end, enum effect, enum how);
	struct change *(*hold)(struct change *, uintptr_t start, uintptr_t end, bool may_move);
	struct change *(*hold_heaps)(void);
	struct change *(*record_populated)(struct change *);
	struct change *(*protect)(uintptr_t start, uintptr_t end, int protection, bool has_key);
	void (*finish)(struct change *, const struct outcome *);
	void (*after_trim)(enum how);
	void (*refresh)(uintptr_t start, uintptr_t end);
	bool (*free_lazily)(uintptr_t start, uintptr_t end);
	uintptr_t (*segment_end)(uintptr_t start);
	void (*before_exit)(void);
};

static const struct memory_callbacks *library;
static uintptr_t page_size;
static bool is_glibc_allocator;
/* The alignment of the heaps of glibc's secondary arenas. */
static uintptr_t heap_alignment;
static bool has_regions;
/* Whether the program has given a protection key to any pages. */
static bool has_keys;
/* Whether `free` must inspect chunks: the allocator is glibc's, and there are regions. */
static bool watches_chunks;
/* No region in the brk heap reaches past this. It is 0 if there is none. */
static uintptr_t heap_end;
/* glibc's cached copy of the program break. */
extern void *__curbrk;

static bool is_watching(void)
{
	return __atomic_load_n(&has_regions, __ATOMIC_ACQUIRE);
}

static struct {
	void *_exit, *brk, *free, *madvise, *malloc_trim, *mmap, *mprotect, *mremap, *munmap, *realloc, *sbrk, *shmat, *shmdt;
} next;

#define CALL_NEXT(name, ...) ({ \
	__typeof__(name) *next_##name = NEXT(name); \
	next_##name ? next_##name(__VA_ARGS__) : (__typeof__(name(__VA_ARGS__)))syscall(SYS_##name, __VA_ARGS__); \
})

/* Looks up all next definitions at load. A later look-up would clear the program's `dlerror`, or free
 * its message while that is being built. Another library's constructor may still call a hook first. */
__attribute__((constructor)) static void look_up_all(void)
{
	(void)NEXT(free), (void)NEXT(realloc), (void)NEXT(malloc_trim), (void)NEXT(brk), (void)NEXT(sbrk);
	(void)NEXT(mmap), (void)NEXT(mremap), (void)NEXT(munmap), (void)NEXT(madvise), (void)NEXT(mprotect);
	(void)NEXT(shmat), (void)NEXT(shmdt), (void)NEXT(_exit);
}

static uintptr_t page_end(uintptr_t address)
{
	uintptr_t page = getpagesize();
	return (address + page - 1) & -page;
}

/* The page-aligned end of a call's range. It is 0 if the range needs no check, because there is no
 * region or the kernel will refuse the range. */
static uintptr_t watched_end(const void *pointer, size_t length)
{
	uintptr_t start = (uintptr_t)pointer, end;
	if (!is_watching() || page_end(start) != start || length > PTRDIFF_MAX)
		return 0;
	end = page_end(start + length);
	return end > start ? end : 0;
}

static struct change *retain(struct change *change, const void *start, size_t length, enum effect effect, enum how how)
{
	uintptr_t end = watched_end(start, length);
	return end ? library->retain(change, (uintptr_t)start, end, effect, how) : change;
}

static struct change *hold(struct change *change, const void *start, size_t length, bool may_move)
{
	uintptr_t end = watched_end(start, length);
	return end ? library->hold(change, (uintptr_t)start, end, may_move) : change;
}

static void finish_as(struct change *change, struct outcome outcome)
{
	if (change)
		library->finish(change, &outcome);
}

static void finish(struct change *change, bool has_failed)
{
	finish_as(change, (struct outcome){ .has_failed = has_failed, .lost_from = NOTHING_LOST });
}

static void refresh(const void *start, size_t length)
{
	uintptr_t end = watched_end(start, length);
	if (end)
		library->refresh((uintptr_t)start, end);
}

int munmap(void *start, size_t length)
{
	struct change *change = retain(NULL, start, length, UNMAP, UNMAPPED);
	int failed = CALL_NEXT(munmap, start, length);
	finish(change, failed);
	return failed;
}

void *mmap(void *wanted, size_t length, int protection, int flags, int fd, off_t offset)
{
	bool replaces = (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED;
	struct change *change = replaces ? retain(NULL, wanted, length, UNMAP, MAPPED_OVER) : NULL;
	void *mapped = CALL_NEXT(mmap, wanted, length, protection, flags, fd, offset);
	finish(change, mapped == MAP_FAILED);
	if (mapped != MAP_FAILED && flags & MAP_SHARED)
		refresh(mapped, length);
	return mapped;
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

/* Before a resize: the pages past the new length will be unmapped, and the others may move. */
static struct change *before_resize(char *old, size_t length, size_t new_length, bool may_move, enum how how)
{
	size_t stays = page_end(new_length < length ? new_length : length);
	struct change *change = stays < length ? retain(NULL, old + stays, length - stays, UNMAP, how) : NULL;
	return may_move ? hold(change, old, stays, true) : change;
}

void *mremap(void *old, size_t length, size_t new_length, int flags, ...)
{
	va_list arguments;
	va_start(arguments, flags);
	void *wanted = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(arguments, void *) : NULL;
	va_end(arguments);
	bool may_move = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) || new_length > length;
	struct change *change = before_resize(old, length, new_length, may_move, REMAPPED);
	if (flags & MREMAP_FIXED)
		change = retain(change, wanted, new_length, UNMAP, MAPPED_OVER);
	void *mapped = CALL_NEXT(mremap, old, length, new_length, flags, wanted);
	finish_as(change, (struct outcome){ mapped == MAP_FAILED, REMAPPED, (uintptr_t)mapped - (uintptr_t)old, NOTHING_LOST });
	return mapped;
}

int madvise(void *start, size_t length, int advice)
{
	struct change *change = NULL;
	uintptr_t end;

	if (advice == MADV_DONTNEED || advice == MADV_DONTNEED_LOCKED)
		change = retain(NULL, start, length, DISCARD, DISCARDED);
	else if (advice == MADV_GUARD_INSTALL)
		change = retain(NULL, start, length, UNMAP, DISCARDED);
	else if (advice == MADV_REMOVE)
		change = retain(NULL, start, length, REMOVE, DISCARDED);
	else if (advice == MADV_FREE && (end = watched_end(start, length)) && library->free_lazily((uintptr_t)start, end))
		return 0;
	int failed = CALL_NEXT(madvise, start, length, advice);
	/* ENOMEM says that the range has a hole. The advice was taken for the rest. */
	finish(change, failed && errno != ENOMEM);
	return failed;
}

static int protect(void *start, size_t length, int protection, int key)
{
	bool restricts = key > 0 || ~protection & (PROT_READ | PROT_WRITE);
	uintptr_t end = restricts ? watched_end(start, length) : 0;
	struct change *change = end ? library->protect((uintptr_t)start, end, protection, key > 0) : NULL;
	int failed = key == -1 ? CALL_NEXT(mprotect, start, length, protection) :
				 syscall(SYS_pkey_mprotect, start, length, protection, key);
	if (key > 0 && !failed)
		STORE(has_keys, true);
	finish(change, failed);
	/* A call that fails may have changed a part of the range. */
	refresh(start, length);
	return failed;
}

int mprotect(void *start, size_t length, int protection)
{
	return protect(start, length, protection, -1);
}

int pkey_mprotect(void *start, size_t length, int protection, int key)
{
	return protect(start, length, protection, key);
}

void *shmat(int id, const void *wanted, int flags)
{
	struct shmid_ds segment;
	int error = errno;
	size_t length = is_watching() && !shmctl(id, IPC_STAT, &segment) ? segment.shm_segsz : 0;
	const void *start = flags & SHM_RND ? (void *)((uintptr_t)wanted & -(uintptr_t)SHMLBA) : wanted;

	errno = error;
	struct change *change = flags & SHM_REMAP ? retain(NULL, start, length, UNMAP, MAPPED_OVER) : NULL;
	void *mapped = CALL_NEXT(shmat, id, wanted, flags);
	finish(change, mapped == MAP_FAILED);
	if (mapped != MAP_FAILED)
		refresh(mapped, length);
	return mapped;
}

int shmdt(const void *start)
{
	size_t length = is_watching() ? library->segment_end((uintptr_t)start) - (uintptr_t)start : 0;
	struct change *change = retain(NULL, start, length, UNMAP, UNMAPPED);
	int failed = CALL_NEXT(shmdt, start);
	finish(change, failed);
	return failed;
}

/* A peer's data is placed in a region shortly before it is acknowledged. A program that exits as soon as
 * it sees the data must let our thread send that acknowledgement. */
void _exit(int status)
{
	void (*next_exit)(int) = look_up(&next._exit, "_exit");

	if (__atomic_load_n(&library, __ATOMIC_ACQUIRE))
		library->before_exit();
	if (next_exit)
		next_exit(status);
	for (;;)
		syscall(SYS_exit_group, status);
}

void _Exit(int status)
{
	_exit(status);
}

static uintptr_t current_break(void)
{
	return (uintptr_t)LOAD(__curbrk);
}

/* Retains the pages that lowering the break would unmap. The callers compare the break afterwards,
 * because the kernel ignores one below the start of the heap and glibc reports that as a success. */
static struct change *before_break(uintptr_t wanted)
{
	uintptr_t start = page_end(wanted), end = page_end(current_break());
	return wanted && start < end ? retain(NULL, (void *)start, end - start, UNMAP, UNMAPPED) : NULL;
}

int brk(void *wanted)
{
	struct change *change = before_break((uintptr_t)wanted);
	int failed = NEXT(brk) ? NEXT(brk)(wanted) : (errno = ENOMEM, -1);
	finish(change, current_break() != (uintptr_t)wanted);
	return failed;
}

void *sbrk(intptr_t increment)
{
	uintptr_t wanted = current_break() + increment;
	struct change *change = increment < 0 && wanted < current_break() ? before_break(wanted) : NULL;
	void *old = NEXT(sbrk) ? NEXT(sbrk)(increment) : (errno = ENOMEM, MAP_FAILED);
	finish(change, current_break() != wanted);
	return old;
}

/* glibc's allocator makes its system calls where no hook sees them, so the hooks below predict them from
 * its chunk headers, as malloc/malloc.c and malloc/arena.c lay those out. Other allocators call the
 * functions above. */

struct chunk {
	/* The size of the previous chunk, if that is free. For a chunk from mmap, its offset in the
	 * mapping. */
	size_t previous_size;
	size_t size_and_flags;
};

/* The first fields of `heap_info`, with which each heap of a secondary arena begins. */
struct heap {
	void *arena;
	const struct heap *previous;
	size_t size;
};

enum { PREVIOUS_IN_USE = 1, IS_MAPPED = 2, IN_OTHER_ARENA = 4, FLAGS = 7 };
enum {
	/* Chunks up to the first size go to a fast bin, and those up to the second mostly to the
	 * tcache. */
	LARGEST_FAST = 128,
	LARGEST_CACHED = 1040,
	SMALLEST = 32,
	/* FASTBIN_CONSOLIDATION_THRESHOLD: a free that leaves a smaller free chunk never trims. */
	TRIMS_FROM = 64 << 10,
};

static struct chunk *chunk_of(void *block)
{
	return (struct chunk *)((uintptr_t)block - sizeof(struct chunk));
}

static size_t size_of(const struct chunk *chunk)
{
	return LOAD(chunk->size_and_flags) & ~(size_t)FLAGS;
}

static struct heap *heap_of(const struct chunk *chunk)
{
	return chunk->size_and_flags & IN_OTHER_ARENA ? (struct heap *)((uintptr_t)chunk & -heap_alignment) : NULL;
}

static uintptr_t end_of(const struct heap *heap)
{
	return heap ? (uintptr_t)heap + LOAD(heap->size) : current_break();
}

/* Where the top chunk will begin once `chunk` is freed, or 0 if the two will not merge. */
static inline uintptr_t top_after_free(const struct chunk *chunk)
{
	const struct chunk *following = (const struct chunk *)((uintptr_t)chunk + size_of(chunk));
	if (end_of(heap_of(chunk)) - ((uintptr_t)following + size_of(following)) >= SMALLEST)
		return 0;
	return (uintptr_t)chunk - (LOAD(chunk->size_and_flags) & PREVIOUS_IN_USE ? 0 : LOAD(chunk->previous_size));
}

/* Holds the regions on the pages that freeing `chunk` could trim. */
static struct change *before_trim(const struct chunk *chunk)
{
	const struct heap *heap = heap_of(chunk);
	if (!heap && !LOAD(heap_end))
		return NULL;
	uintptr_t top = top_after_free(chunk), end = end_of(heap);
	if (!top || end < top + TRIMS_FROM || (!heap && top >= LOAD(heap_end)))
		return NULL;
	if (!heap || top - (uintptr_t)heap >= 2 * SMALLEST)
		return hold(NULL, (void *)page_end(top + SMALLEST), end - page_end(top + SMALLEST), false);
	/* A heap that becomes empty is unmapped whole, and the trim goes on with those before it. */
	struct change *change = NULL;
	for (const struct heap *each = heap; each; each = each->previous)
		change = hold(change, each, LOAD(each->size), false);
	return change && heap->previous ? library->record_populated(change) : change;
}

/* Notices afterwards that the main heap was trimmed. That cannot be predicted when a small chunk, or the
 * consolidation of the fast bins, joins a large free chunk to the top. */
static inline void check_break(enum how how)
{
	if (__builtin_expect(current_break() + page_size <= LOAD(heap_end), 0))
		library->after_trim(how);
}

static void after_trim(struct change *change, const struct heap *heap, enum how how)
{
	if (change) {
		int error = errno;
		bool is_gone = heap && syscall(SYS_msync, heap, sizeof *heap, MS_ASYNC);
		errno = error;
		finish_as(change, (struct outcome){ .how = how, .lost_from = is_gone ? 0 : page_end(end_of(heap)) });
	}
	check_break(how);
}

#define GLIBC_FREE ((__typeof__(free) *)LOAD(next.free))

__attribute__((noinline)) static void free_and_retain(void *block)
{
	struct chunk *chunk = chunk_of(block), header = *chunk;

	if (header.size_and_flags & IS_MAPPED) {
		char *start = (char *)chunk - header.previous_size;
		struct change *change = retain(NULL, start, header.previous_size + size_of(chunk), UNMAP, FREED);
		if (change)
			*chunk = header; /* It has left with its page, and glibc has yet to read it. */
		GLIBC_FREE(block);
		finish(change, false);
	} else {
		const struct heap *heap = heap_of(chunk);
		struct change *change = before_trim(chunk);
		GLIBC_FREE(block);
		after_trim(change, heap, FREED);
	}
}

__attribute__((noinline)) static void free_and_check(void *block)
{
	GLIBC_FREE(block);
	check_break(FREED);
}

/* Most large chunks neither have a mapping nor border the top. */
__attribute__((noinline)) static void free_large(void *block)
{
	const struct chunk *chunk = chunk_of(block);
	bool is_in_main_heap = !(chunk->size_and_flags & (IS_MAPPED | IN_OTHER_ARENA));

	if (is_in_main_heap && !LOAD(heap_end))
		GLIBC_FREE(block);
	else if (is_in_main_heap && !top_after_free(chunk))
		free_and_check(block);
	else
		free_and_retain(block);
}

/* The next definition of `free`, which is looked up on the first call. */
static void first_free(void *block);
static void (*next_free)(void *) = first_free;

static void first_free(void *block)
{
	void (*found)(void *) = NEXT(free);
	if (found) {
		STORE(next_free, found);
		found(block);
	}
}

void free(void *block)
{
	if (!LOAD(watches_chunks) || !block)
		LOAD(next_free)(block);
	else if (__builtin_expect(chunk_of(block)->size_and_flags > LARGEST_CACHED + FLAGS, 0))
		free_large(block);
	else if (LOAD(heap_end))
		free_and_check(block);
	else
		GLIBC_FREE(block);
}

/* Resizes a block that has its own mapping. glibc uses mremap, and if that fails, it copies the block
 * and unmaps it. */
static void *realloc_mapped(void *block, size_t size)
{
	struct chunk *chunk = chunk_of(block);
	size_t offset = chunk->previous_size, length = offset + size_of(chunk);
	size_t new_length = page_end(offset + ((size + sizeof(size_t) + 15) & -16) + sizeof(size_t));
	struct change *change = before_resize((char *)chunk - offset, length, new_length, true, REALLOCATED);
	void *result = NEXT(realloc)(block, size);

	if (change) {
		bool is_remapped = result && chunk_of(result)->size_and_flags & IS_MAPPED && chunk_of(result)->previous_size == offset;
		uintptr_t moved_by = is_remapped ? (uintptr_t)chunk_of(result) - (uintptr_t)chunk : 0;
		/* If neither the address nor the length has changed, no pages were lost. */
		bool is_same = is_remapped && !moved_by && offset + size_of(chunk_of(result)) == length;
		finish_as(change, (struct outcome){ !result || is_same, REALLOCATED, moved_by, is_remapped ? NOTHING_LOST : 0 });
	}
	return result;
}

void *realloc(void *block, size_t size)
{
	__typeof__(realloc) *next_realloc = NEXT(realloc);
	if (!next_realloc)
		return errno = ENOMEM, NULL;
	if (!block || !LOAD(watches_chunks) || size > PTRDIFF_MAX)
		return next_realloc(block, size);
	if (!size)
		return free_large(block), NULL;

	struct chunk *chunk = chunk_of(block);
	if (chunk->size_and_flags & IS_MAPPED)
		return realloc_mapped(block, size);
	const struct heap *heap = heap_of(chunk);
	struct change *change = size_of(chunk) > LARGEST_CACHED ? before_trim(chunk) : NULL;
	void *result = next_realloc(block, size);
	after_trim(change, heap, REALLOCATED);
	return result;
}

int malloc_trim(size_t pad)
{
	struct change *change = LOAD(watches_chunks) ? library->hold_heaps() : NULL;
	int released = NEXT(malloc_trim)(pad);
	finish_as(change, (struct outcome){ .how = FREED, .lost_from = NOTHING_LOST });
	check_break(FREED);
	return released;
}

/* The library frees its own blocks under locks, where it cannot wait for the users of a region. So a
 * block whose free could make glibc trim registered pages is kept, until another such block replaces it.
 * Returns the block that may be freed now, or null. */
void *softverbs_hooks_own_block_to_free(void *block)
{
	static void *topmost;
	struct chunk *chunk = chunk_of(block);

	if (!LOAD(heap_end) || (uintptr_t)block > current_break() || chunk->size_and_flags & (IS_MAPPED | IN_OTHER_ARENA))
		return block;
	uintptr_t top = size_of(chunk) > LARGEST_FAST ? top_after_free(chunk) : 0;
	bool could_trim = top && page_end(top + SMALLEST) < LOAD(heap_end);
	return could_trim ? __atomic_exchange_n(&topmost, block, __ATOMIC_ACQ_REL) : block;
}

static void watch(bool any, uintptr_t end)
{
	__atomic_store_n(&has_regions, any, __ATOMIC_RELEASE);
	if (is_glibc_allocator) {
		STORE(heap_end, end);
		STORE(watches_chunks, any);
	}
}

struct attachment {
	/* With this the library updates `has_regions` and `heap_end`. */
	__typeof__(watch) *watch;
	const bool *has_keys;
};

/* Connects the hooks to the library. */
struct attachment softverbs_hooks_attach(const struct memory_callbacks *attached, uintptr_t alignment)
{
	Dl_info allocator;
	const char *preloaded = getenv("LD_PRELOAD");
	/* valgrind replaces glibc's functions in place. */
	bool is_replaced = preloaded && strstr(preloaded, "/vgpreload_");

	library = attached;
	heap_alignment = alignment;
	page_size = getpagesize();
	is_glibc_allocator = !is_replaced && dladdr(NEXT(free), &allocator) && strstr(allocator.dli_fname, "/libc.so.6");
	return (struct attachment){ watch, &has_keys };
}
