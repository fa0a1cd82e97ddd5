/* --map-memory: whole pages move onto memory that peers map, and the program notices nothing. */
#include "../harness/fixture.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define MAPPED .options = "--map-memory", .shared_memory = true, .processes = true
#define PAGE ((size_t)getpagesize())

static bool is_shared(const void *byte)
{
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	uintptr_t start, end;
	char mode[5];

	do
		EQUAL(fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, mode), 3);
	while ((uintptr_t)byte >= end);
	fclose(maps);
	return mode[3] == 's';
}

static void refuse_copies_by_the_kernel(void)
{
#define REFUSE(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		REFUSE(process_vm_writev), REFUSE(process_vm_readv),
		REFUSE(pwrite64), REFUSE(pread64), REFUSE(pwritev), REFUSE(preadv),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ COUNT(rules), rules }));
}

PAIR(one_sided_requests_need_no_system_call, MAPPED, .both_apis = true)
{
	struct end *e = CONNECTED();

	peers_can_talk(e);
	if (responder) {
		fill(e->buf + 32 * KiB, 20000, 7);
		barrier();
		barrier();
		for (int i = 0; i < 4; i++)
			holds(e->buf + 4 * KiB * i, 8 << 3 * i, i);
		return;
	}
	refuse_copies_by_the_kernel();
	barrier();
	for (int i = 0; i < 4; i++) {
		fill(e->buf, 8 << 3 * i, i);
		DO(e, IBV_WR_RDMA_WRITE, .length = 8 << 3 * i, .remote = 4 * KiB * i);
	}
	DO(e, IBV_WR_RDMA_READ, .length = 20000, .remote = 32 * KiB);
	holds(e->buf, 20000, 7);
	DO(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .remote = 60 * KiB, .compare_add = 5);
	DO(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .remote = 60 * KiB, .compare_add = 5);
	EQUAL(*(uint64_t *)e->buf, 5);
	barrier();
}

PAIR(device_memory_is_shared_without_the_option, .shared_memory = true, .processes = true)
{
	struct ibv_dm *dm = MADE(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = 100 }));
	struct ibv_mr *mr = MADE(ibv_reg_dm_mr(pd, dm, 20, 80, FULL_ACCESS | IBV_ACCESS_ZERO_BASED));
	struct end *e = CONNECTED();

	if (responder) {
		oob_send(mr->rkey);
		barrier();
		OK(ibv_memcpy_from_dm(e->buf, dm, 20, 80));
		holds(e->buf, 80, 1);
		return;
	}
	e->peer.addr = 0;
	refuse_copies_by_the_kernel();
	fill(e->buf, 80, 1);
	DO(e, IBV_WR_RDMA_WRITE, .length = 80, .rkey = oob_recv());
	barrier();
}

PAIR(the_edges_of_a_region_stay_private_and_are_reached_too, MAPPED)
{
	enum { LENGTH = 300000 };
	uint8_t *memory = pages(MiB), *start = memory + 100;
	struct end *e = END();

	e->mr = new_mr(e->buf = start, LENGTH, FULL_ACCESS);
	CHECK(!is_shared(start) && is_shared(start + PAGE) && !is_shared(start + LENGTH - 1));
	connect_to_peer(e);
	if (requester) {
		fill(start, LENGTH, 1);
		DO(e, IBV_WR_RDMA_WRITE, .length = LENGTH);
		memset(start, 0, LENGTH);
		DO(e, IBV_WR_RDMA_READ, .length = LENGTH);
	}
	barrier();
	holds(start, LENGTH, 1);
	untouched(memory, 100);
	untouched(start + LENGTH, PAGE);
}

SOLO(deregistration_makes_the_pages_ordinary_again, MAPPED)
{
	uint8_t *memory = pages(4 * PAGE);

	fill(memory, 4 * PAGE, 1);
	struct ibv_mr *mr = new_mr(memory, 4 * PAGE, FULL_ACCESS);
	CHECK(is_shared(memory));
	holds(memory, 4 * PAGE, 1);
	fill(memory, 4 * PAGE, 2);
	OK(ibv_dereg_mr(mr));
	CHECK(!is_shared(memory));
	holds(memory, 4 * PAGE, 2);
	OK(madvise(memory, 4 * PAGE, MADV_DONTNEED));
	untouched(memory, 4 * PAGE);
}

SOLO(a_child_has_its_own_copy, MAPPED)
{
	uint8_t *memory = pages(4 * PAGE), go;
	int line[2];

	new_mr(memory, 4 * PAGE, FULL_ACCESS);
	fill(memory, 4 * PAGE, 1);
	OK(pipe(line));
	pid_t child = fork_worker();
	if (!child) {
		EQUAL(read(line[0], &go, 1), 1);
		holds(memory, 4 * PAGE, 1);
		fill(memory, 4 * PAGE, 3);
		_exit(is_shared(memory));
	}
	fill(memory, 4 * PAGE, 2);
	EQUAL(write(line[1], "", 1), 1);
	exits_cleanly(child);
	holds(memory, 4 * PAGE, 2);
}

static struct ibv_mr *register_pages_around(void *bytes, size_t length)
{
	uintptr_t start = (uintptr_t)bytes & -PAGE, end = ((uintptr_t)bytes + length + PAGE - 1) & -PAGE;
	return new_mr((void *)start, end - start, FULL_ACCESS);
}

/* As registration caches do, which round regions out over the allocator's own data. */
PAIR(regions_on_the_heap_work_across_a_fork, MAPPED)
{
	struct end *e = END();

	e->mr = register_pages_around(MADE(malloc(20000)), 20000);
	e->buf = e->mr->addr;
	for (int i = 0; i < 8; i++)
		register_pages_around(MADE(malloc(20000)), 20000);
	uint8_t *inside = e->buf + PAGE;
	CHECK(is_shared(inside));
	connect_to_peer(e);
	for (int round = 0; round < 6; round++) {
		pid_t child = round == 3 ? fork_worker() : -1;
		if (!child) {
			for (int i = 0; i < 1000; i++)
				free(MADE(calloc(1, 8 * i + 8)));
			memset(inside, 0, 8);
			_exit(0);
		}
		if (child > 0)
			exits_cleanly(child);
		barrier();
		if (requester) {
			fill(inside, 8, round);
			DO(e, IBV_WR_RDMA_WRITE, .length = 8, .local = PAGE, .remote = PAGE);
		}
		barrier();
		holds(inside, 8, round);
	}
}

SOLO(realloc_does_not_grow_a_buffer_into_its_neighbour, MAPPED)
{
	uint8_t *upper = MADE(malloc(4 * MiB)), *lower = MADE(malloc(4 * MiB));

	fill(upper, 4 * MiB, 1);
	register_pages_around(upper, 4 * MiB);
	register_pages_around(lower, 4 * MiB);
	CHECK(is_shared(upper) && is_shared(lower));
	fill(MADE(realloc(lower, 8 * MiB)), 8 * MiB, 2);
	holds(upper, 4 * MiB, 1);
}

PAIR(a_region_that_is_registered_again_gets_its_new_pages, MAPPED)
{
	struct end *e = CONNECTED();

	if (responder) {
		CHECK(mmap(e->buf, 64 * KiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == e->buf);
		OK(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, e->buf, 64 * KiB, 0));
	}
	barrier();
	if (requester) {
		fill(e->buf, 8, 1);
		DO(e, IBV_WR_RDMA_WRITE, .length = 8);
	}
	barrier();
	holds(e->buf, 8, 1);
}

PAIR(regions_that_overlap_share_their_pages, MAPPED)
{
	uint8_t *memory = pages(12 * PAGE);
	struct ibv_mr *first = new_mr(memory, 8 * PAGE, FULL_ACCESS);
	struct end *e = END();

	e->mr = new_mr(e->buf = memory + 4 * PAGE, 8 * PAGE, FULL_ACCESS);
	OK(ibv_dereg_mr(first));
	CHECK(!is_shared(memory) && is_shared(memory + 4 * PAGE) && is_shared(memory + 11 * PAGE));
	connect_to_peer(e);
	if (requester) {
		refuse_copies_by_the_kernel();
		fill(e->buf, 8 * PAGE, 1);
		DO(e, IBV_WR_RDMA_WRITE, .length = 8 * PAGE);
	}
	barrier();
	OK(ibv_dereg_mr(e->mr));
	CHECK(!is_shared(memory + 4 * PAGE));
	holds(e->buf, 8 * PAGE, 1);
}

/* A peer may be writing to them through the first region. */
SOLO(pages_that_an_unmapped_region_touches_are_left_alone, MAPPED)
{
	uint8_t *memory = pages(4 * PAGE);

	new_mr(memory + PAGE, 100, FULL_ACCESS);
	new_mr(memory, 4 * PAGE, FULL_ACCESS);
	CHECK(!is_shared(memory + PAGE));
}

static atomic_bool stop;

/* Adds one to each page in turn, and returns how often. */
static void *keep_counting(void *memory)
{
	uintptr_t rounds = 0;

	for (; !stop || !rounds; rounds++)
		for (size_t at = 0; at < 256 * PAGE; at += PAGE)
			++*(volatile uint64_t *)(memory + at);
	return (void *)rounds;
}

SOLO(no_write_of_another_thread_is_lost, MAPPED)
{
	uint8_t *memory = pages(256 * PAGE);
	struct ibv_mr *mr = new_mr(memory, 256 * PAGE, FULL_ACCESS);
	pthread_t counter = start_thread(keep_counting, memory);

	CHECK(is_shared(memory));
	UNTIL(*(volatile uint64_t *)memory);
	OK(ibv_dereg_mr(mr));
	CHECK(!is_shared(memory));
	stop = true;
	uint64_t rounds = (uintptr_t)join_thread(counter);
	for (size_t at = 0; at < 256 * PAGE; at += PAGE)
		EQUAL(*(uint64_t *)(memory + at), rounds);
	OK(madvise(memory, PAGE, MADV_DONTNEED));
	untouched(memory, PAGE);

	stop = false;
	counter = start_thread(keep_counting, memory = pages(256 * PAGE));
	new_mr(memory, 256 * PAGE, FULL_ACCESS);
	CHECK(!is_shared(memory));
	stop = true;
	join_thread(counter);
}

SOLO(stacks_and_files_are_left_alone, MAPPED)
{
	uint8_t on_stack[4 * PAGE];
	int file = fileno(MADE(tmpfile()));

	new_mr(on_stack, sizeof on_stack, FULL_ACCESS);
	CHECK(!is_shared(on_stack + 2 * PAGE));
	OK(ftruncate(file, PAGE));
	uint8_t *of_file = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
	new_mr(of_file, PAGE, FULL_ACCESS);
	CHECK(!is_shared(of_file));
}

SOLO(pages_keep_their_protection_key, MAPPED)
{
	uint8_t *memory = pages(2 * PAGE);

	OK(pkey_mprotect(memory, PAGE, PROT_READ | PROT_WRITE, new_protection_key()));
	new_mr(memory, PAGE, FULL_ACCESS);
	new_mr(memory + PAGE, PAGE, FULL_ACCESS);
	CHECK(!is_shared(memory) && is_shared(memory + PAGE));
}

/* Registration caches learn of an munmap or an mremap only afterwards. */
SOLO(a_late_deregistration_harms_neither_new_pages_nor_moved_ones, MAPPED)
{
	uint8_t *memory = pages(4 * PAGE), *elsewhere = pages(4 * PAGE);
	struct ibv_mr *mr = new_mr(memory, 4 * PAGE, FULL_ACCESS);

	fill(memory, 4 * PAGE, 1);
	CHECK(mremap(memory, 3 * PAGE, 3 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
	CHECK(mmap(memory, 4 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == memory);
	fill(memory, 4 * PAGE, 2);
	OK(ibv_dereg_mr(mr));
	new_mr(memory, 4 * PAGE, FULL_ACCESS);
	holds(memory, 4 * PAGE, 2);
	holds(elsewhere, 3 * PAGE, 1);
	CHECK(!is_shared(elsewhere));
}
