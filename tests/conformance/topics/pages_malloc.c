/* A region keeps its pages when the allocator returns them to the kernel. A block shares its first and
 * last pages with its neighbours, so only the middle of it is used. */
#include "pages.h"

#include <dlfcn.h>
#include <malloc.h>

enum { BLOCK = 4 * MiB, MARGIN = 256 * KiB };

/* An end whose peer is yet to be named. It is made first, so that its memory lies below the blocks. */
static struct end *writer(void)
{
	struct end *e = END(.size = SIZE);
	void *volatile room = malloc(100 * KiB), *volatile more = malloc(100 * KiB), *volatile fence = malloc(2 * KiB);

	join(e, END());
	free(room), free(more), (void)fence;
	return e;
}

static void aim_at_middle(struct end *e, uintptr_t block)
{
	e->peer.addr = block + BLOCK / 2;
	fill((void *)e->peer.addr, SIZE, 1);
	e->peer.rkey = new_mr((void *)block, BLOCK, FULL_ACCESS)->rkey;
}

/* The block's pages have gone back to the kernel, and the next block may have their addresses. */
static void spares_the_next_block(struct end *e)
{
	uint8_t *next = memset(MADE(malloc(BLOCK)), 0, BLOCK);

	writes_and_reads(e, SIZE, 2);
	untouched(next, BLOCK);
}

SOLO(a_block_with_its_own_mapping_can_be_freed)
{
	struct end *e = writer();
	void *block = MADE(memalign(64 * KiB, BLOCK));

	aim_at_middle(e, (uintptr_t)block);
	free(block);
	spares_the_next_block(e);
}

SOLO(a_block_with_its_own_mapping_can_be_resized)
{
	struct end *e = writer();
	uint8_t *block = MADE(malloc(BLOCK));

	aim_at_middle(e, (uintptr_t)block);
	block = MADE(realloc(block, 8 * BLOCK));
	holds(block + BLOCK / 2, SIZE, 1);
	reads(e, SIZE, 1);
	MADE(realloc(block, MARGIN));
	reads(e, SIZE, 1);
	spares_the_next_block(e);
}

static void *frees_the_top_of_its_heap(void *shrinks)
{
	open_device();
	struct end *e = writer();
	void *block = MADE(malloc(BLOCK));

	aim_at_middle(e, (uintptr_t)block);
	if (shrinks)
		MADE(realloc(block, 16));
	else
		free(block);
	spares_the_next_block(e);
	return NULL;
}

SOLO(the_heap_of_any_thread_can_be_trimmed, .unopened = true)
{
	mallopt(M_MMAP_THRESHOLD, 2 * BLOCK);
	for (uintptr_t shrinks = 0; shrinks < 2; shrinks++) {
		frees_the_top_of_its_heap((void *)shrinks);
		join_thread(start_thread(frees_the_top_of_its_heap, (void *)shrinks));
	}
}

/* The small block is freed with the thread's cache full, and joins the large one to the top. */
SOLO(a_small_block_can_cause_the_trimming)
{
	enum { SMALL = 1000 };
	mallopt(M_MMAP_THRESHOLD, 2 * BLOCK);
	struct end *e = writer();
	void *small[2000], *block = MADE(malloc(BLOCK));
	uintptr_t start = (uintptr_t)block;
	int count = 0;

	aim_at_middle(e, start);
	while (count < 20 || (uintptr_t)small[count - 1] < start)
		CHECK(count < COUNT(small)), small[count++] = MADE(malloc(SMALL));
	free(block);
	for (int i = 0; i < count; i++)
		free(small[i]);
	CHECK((uintptr_t)sbrk(0) < start + BLOCK / 2);
	spares_the_next_block(e);
}

SOLO(malloc_trim_may_drop_the_middle_of_the_heap)
{
	mallopt(M_MMAP_THRESHOLD, 2 * BLOCK);
	struct end *e = writer(), *live = writer();
	void *block = MADE(malloc(BLOCK)), *above = MADE(malloc(BLOCK));

	aim_at_middle(e, (uintptr_t)block), aim_at_middle(live, (uintptr_t)above);
	free(block);
	malloc_trim(0);
	spares_the_next_block(e);
	writes_and_reads(live, SIZE, 3);
	holds((void *)live->peer.addr, SIZE, 3);
}

static void *trims(void *is_done)
{
	while (!__atomic_load_n((bool *)is_done, __ATOMIC_RELAXED))
		malloc_trim(0), usleep(100);
	return NULL;
}

SOLO(pages_can_be_protected_while_another_thread_trims)
{
	uint8_t *buffer = MADE(aligned_alloc(PAGE, PAGE));
	struct end *e = looped(buffer, PAGE);
	bool is_done = false;
	pthread_t trimmer;

	OK(pthread_create(&trimmer, NULL, trims, &is_done));
	for (int i = 0; i < 3000; i++) {
		OK(mprotect(buffer, PAGE, PROT_READ));
		writes_and_reads(e, 64, i);
		OK(mprotect(buffer, PAGE, READ_WRITE));
	}
	__atomic_store_n(&is_done, true, __ATOMIC_RELAXED);
	OK(pthread_join(trimmer, NULL));
}

/* These fill three heaps of a thread's arena, and the last free unmaps two of them. */
enum { PIECES = 1600, PIECE = 100000 };
static void *pieces[PIECES];

static void *allocates_pieces(void *unused)
{
	for (int i = 0; i < PIECES; i++)
		pieces[i] = MADE(malloc(PIECE));
	return unused;
}

static void frees_several_heaps(void)
{
	struct end *e = writer();
	pthread_t thread;

	OK(pthread_create(&thread, NULL, allocates_pieces, NULL) || pthread_join(thread, NULL));
	e->peer.addr = (uintptr_t)pieces[900];
	e->peer.rkey = new_mr(pieces[900], PIECE, FULL_ACCESS)->rkey;
	for (int i = 0; i < PIECES; i++)
		free(pieces[i]);
	writes_and_reads(e, PIECE, 2);
}

SOLO(one_free_may_unmap_several_heaps)
{
	frees_several_heaps();
}

/* Starts the case again, in a changed environment. */
static void start_again(void)
{
	static char line[4 * KiB];

	CHECK(read(open("/proc/self/cmdline", O_RDONLY), line, sizeof line - 1) > 0);
	OK(execv(line, (char *[]){ line, line + strlen(line) + 1, NULL }));
}

SOLO(heaps_may_be_sized_for_huge_pages, .unopened = true)
{
	if (!getenv("GLIBC_TUNABLES")) {
		OK(setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=2", 1));
		start_again();
	}
	open_device();
	frees_several_heaps();
}

/* Registration caches hear of no unmapping here, and go on with the region. */
SOLO(a_freed_block_whose_pages_stay_keeps_its_region)
{
	mallopt(M_MMAP_THRESHOLD, 2 * BLOCK), mallopt(M_TRIM_THRESHOLD, 4 * BLOCK);
	struct end *e = writer();
	void *block = MADE(malloc(BLOCK));
	uintptr_t start = (uintptr_t)block;

	aim_at_middle(e, start);
	free(block);
	uintptr_t next = (uintptr_t)MADE(malloc(BLOCK));
	CHECK(next < start + MARGIN && start < next + MARGIN);
	writes_and_reads(e, SIZE, 2);
	holds((void *)e->peer.addr, SIZE, 2);
}

SOLO(the_program_may_lower_the_break_itself)
{
	struct end *e = writer();
	uintptr_t start = (uintptr_t)sbrk(BLOCK);

	aim_at_middle(e, start);
	EQUAL((uintptr_t)sbrk(-BLOCK), start + BLOCK);
	EQUAL((uintptr_t)sbrk(BLOCK), start);
	reads(e, SIZE, 1);
	writes_and_reads(e, SIZE, 2);
	untouched((void *)e->peer.addr, SIZE);
}

/* These allocators give pages back by `madvise`, with their own locks held. The case starts again with
 * the one named in LD_PRELOAD, behind the hooks. */
static void with_allocator(const char *library, const char *variable, const char *value)
{
	enum { BLOCKS = 8 };
	static char preload[4 * KiB];
	const char *ours = getenv("LD_PRELOAD");

	if (!strstr(ours, library)) {
		int hooks = strcspn(ours, ":");
		snprintf(preload, sizeof preload, "%.*s:%s%s", hooks, ours, library, ours + hooks);
		OK(setenv("LD_PRELOAD", preload, 1) || setenv(variable, value, 1));
		start_again();
	}
	MADE(dlopen(library, RTLD_LAZY | RTLD_NOLOAD));
	open_device();
	struct end *e = writer();
	for (int i = 0; i < BLOCKS; i++) {
		void *block = MADE(malloc(BLOCK));
		aim_at_middle(e, (uintptr_t)block);
		free(block);
		reads(e, SIZE, 1);
		spares_the_next_block(e);
	}
}

SOLO(jemalloc_can_purge_a_registered_block, .unopened = true)
{
	with_allocator("libjemalloc.so.2", "MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0");
}

SOLO(tcmalloc_can_release_a_registered_block, .unopened = true)
{
	with_allocator("libtcmalloc_minimal.so.4", "TCMALLOC_AGGRESSIVE_DECOMMIT", "true");
}
