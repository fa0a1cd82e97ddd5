/* A region keeps its pages, whatever the program does to their addresses. */
#include "../harness/streams.h"
#include "pages.h"

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/shm.h>

/* Ways to be left with zeros at the same addresses. */

static void unmaps(uint8_t *start)
{
	OK(munmap(start, LENGTH));
	map_at(start, LENGTH, ANONYMOUS | MAP_FIXED_NOREPLACE, -1);
}

static void maps_over(uint8_t *start)
{
	map_at(start, LENGTH, ANONYMOUS | MAP_FIXED, -1);
}

static void remaps_over(uint8_t *start)
{
	CHECK(mremap(pages(LENGTH), LENGTH, LENGTH, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
}

static void discards(uint8_t *start)
{
	OK(madvise(start, LENGTH, MADV_DONTNEED));
}

static void discards_page_by_page(uint8_t *start)
{
	for (size_t turn = 0; turn < 2; turn++)
		for (size_t at = turn * PAGE; at < LENGTH; at += 2 * PAGE)
			OK(madvise(start + at, PAGE, MADV_DONTNEED));
}

static void protects_and_maps_over(uint8_t *start)
{
	OK(mprotect(start, LENGTH, PROT_NONE));
	maps_over(start);
}

static void attaches_over(uint8_t *start)
{
	int id = shmget(IPC_PRIVATE, LENGTH, 0600);
	void *attached = shmat(id, start, SHM_REMAP);
	OK(shmctl(id, IPC_RMID, NULL));
	CHECK(attached == start);
}

static void (*const ways[])(uint8_t *) = {
	maps_over, remaps_over, discards, discards_page_by_page, protects_and_maps_over, attaches_over,
};

/* Each kind of request finds the responder's old bytes, and changes them. */
static void responder_is_served(struct end *e)
{
	if (responder)
		receive(e, 1, 0, SIZE);
	barrier();
	if (requester) {
		reads(e, SIZE, 1);
		writes_and_reads(e, SIZE, 2);
		uint64_t word = *(uint64_t *)(e->buf + START);
		for (int i = 0; i < 2; i++) {
			DO(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .remote = START, .compare_add = 5);
			EQUAL(*(uint64_t *)e->buf, word + 5 * i);
		}
		fill(e->buf, SIZE, 3);
		DO(e, IBV_WR_SEND, .length = SIZE);
	} else {
		succeeds(e->cq, 1);
	}
	barrier();
	if (requester)
		reads(e, SIZE, 3);
	barrier();
}

/* The same for the requester's own buffer, with SGEs that cross the bounds of the replaced pages. */
static void requester_is_served(struct end *e)
{
	struct ibv_sge list[] = { part(e->mr, 0, 100), part(e->mr, 100, START), part(e->mr, START + 100, SIZE - START - 100) };

	for (int seed = 1; seed <= 2; seed++) {
		if (responder) {
			memset(e->buf, 0, SIZE);
			receive(e, 1, 0, SIZE);
		}
		barrier();
		if (requester) {
			DO(e, IBV_WR_SEND, .sges = list, .num_sge = COUNT(list));
		} else {
			succeeds(e->cq, 1);
			holds(e->buf, SIZE, seed);
			fill(e->buf, SIZE, 2);
		}
		barrier();
		if (requester)
			DO(e, IBV_WR_RDMA_READ, .sges = list, .num_sge = COUNT(list));
		barrier();
	}
}

static void at_each_end(void (*change)(uint8_t *), uint8_t *(*make)(void), void (*check)(uint8_t *))
{
	for (int changer = 0; changer < 2; changer++) {
		struct end *e = connected(make());
		if (side == changer)
			change(e->buf + START);
		barrier();
		(changer ? requester_is_served : responder_is_served)(e);
		if (side == changer)
			check(e->buf + START);
	}
}

static uint8_t *private_memory(void) { return pages(SIZE); }
static uint8_t *shared_memory(void) { return map_at(NULL, SIZE, MAP_SHARED | MAP_ANONYMOUS, -1); }
static uint8_t *shared_file(void) { return map_at(NULL, SIZE, MAP_SHARED, new_file(SIZE)); }
static uint8_t *private_file(void) { return map_at(NULL, SIZE, MAP_PRIVATE, new_file(SIZE)); }
static uint8_t *(*const kinds[])(void) = { private_memory, shared_memory, shared_file, private_file };

static void has_zeros(uint8_t *start) { untouched(start, LENGTH); }
static void is_not_looked_at(uint8_t *start) { (void)start; }

PAIR(pages_that_are_given_away_keep_their_bytes_and_spare_the_next)
{
	for (int i = 0; i < COUNT(ways); i++)
		at_each_end(ways[i], private_memory, has_zeros);
}

static void leaves_unmapped(uint8_t *start) { OK(munmap(start, LENGTH)); }

PAIR(every_kind_of_mapping_can_be_unmapped)
{
	for (int i = 0; i < COUNT(kinds); i++) {
		at_each_end(leaves_unmapped, kinds[i], is_not_looked_at);
		at_each_end(maps_over, kinds[i], has_zeros);
	}
}

static void makes_read_only(uint8_t *start) { OK(mprotect(start, LENGTH, PROT_READ)); }
static void makes_inaccessible(uint8_t *start) { OK(mprotect(start, LENGTH, PROT_NONE)); }

/* The requests have reached the program's own pages, so the buffer holds one whole payload. */
static void shows_what_was_written(uint8_t *start)
{
	OK(mprotect(start, LENGTH, READ_WRITE));
	holds(start - START, SIZE, responder ? 3 : 2);
}

PAIR(every_kind_of_mapping_can_be_protected)
{
	for (int i = 0; i < COUNT(kinds); i++) {
		at_each_end(makes_read_only, kinds[i], shows_what_was_written);
		at_each_end(makes_inaccessible, kinds[i], shows_what_was_written);
	}
}

static __thread int key;
static __thread uint8_t *(*kind)(void);

static void gives_a_key(uint8_t *start) { OK(pkey_mprotect(start, LENGTH, READ_WRITE, key)); }
static void denies_the_key(uint8_t *start) { (void)start, OK(pkey_set(key, PKEY_DISABLE_ACCESS)); }
static void gives_a_denied_key(uint8_t *start) { gives_a_key(start), denies_the_key(start); }
static void protects_and_gives_a_denied_key(uint8_t *start) { makes_read_only(start), gives_a_denied_key(start); }
static void protects_for_a_moment(uint8_t *start) { makes_read_only(start), OK(mprotect(start, LENGTH, READ_WRITE)), denies_the_key(start); }
static void allows_the_key(uint8_t *start) { OK(pkey_set(key, 0)), shows_what_was_written(start); }

static uint8_t *keyed_memory(void)
{
	uint8_t *memory = kind();

	gives_a_key(memory + START);
	return memory;
}

PAIR(every_kind_of_mapping_can_get_a_protection_key_before_or_after_its_registration)
{
	key = new_protection_key();
	for (int i = 0; i < COUNT(kinds); i++) {
		kind = kinds[i];
		at_each_end(gives_a_denied_key, kind, allows_the_key);
		at_each_end(denies_the_key, keyed_memory, allows_the_key);
		at_each_end(protects_and_gives_a_denied_key, kind, allows_the_key);
		at_each_end(protects_for_a_moment, keyed_memory, allows_the_key);
	}
}

static void streams_with_the_key_denied(unsigned access)
{
	uint8_t *memory = pages(SIZE);

	OK(pkey_mprotect(memory, SIZE, READ_WRITE, key));
	struct end *e = connect_to_peer(with_buffer(END(), memory, SIZE, access));

	fill(memory + SIZE - 8, 8, 2 + requester);
	denies_the_key(memory);
	warm_up(e, WARM);
	EQUAL(pkey_get(key), PKEY_DISABLE_ACCESS);
	OK(pkey_set(key, 0));
	holds(memory + SIZE - 8, 8, 3);
}

PAIR(a_stream_runs_between_threads_that_deny_themselves_their_buffers)
{
	key = new_protection_key();
	streams_with_the_key_denied(FULL_ACCESS);
	streams_with_the_key_denied(FULL_ACCESS | IBV_ACCESS_ON_DEMAND);
}

/* Sealed pages cannot be moved, so the hook copies them before it learns that its call fails. */
SOLO(sealed_pages_with_a_denied_key_outlast_a_munmap)
{
	enum { MSEAL = 462 };
	uint8_t *memory = pages(SIZE);
	struct end *e = looped(memory, SIZE);

	key = new_protection_key();
	gives_a_denied_key(memory + START);
	if (syscall(MSEAL, memory, (size_t)SIZE, 0L))
		cannot_run("there is no mseal");
	REFUSED(!munmap(memory, SIZE), EPERM);
	reads(e, SIZE, 1);
}

enum { GUARD_INSTALL = 102 };

static void installs_a_guard(uint8_t *start) { OK(madvise(start, LENGTH, GUARD_INSTALL)); }

PAIR(pages_that_give_way_to_a_guard_keep_their_bytes)
{
	if (madvise(shared_memory(), PAGE, GUARD_INSTALL))
		cannot_run("there are no guards on shared pages");
	for (int i = 0; i < COUNT(kinds); i++)
		at_each_end(installs_a_guard, kinds[i], is_not_looked_at);
}

static void *fills_missing_pages(void *argument)
{
	int faults = (intptr_t)argument;
	uint8_t *source = pages(PAGE);

	*(uint64_t *)source = 7;
	for (struct uffd_msg fault; read(faults, &fault, sizeof fault) == sizeof fault;) {
		struct uffdio_copy copy = { .dst = fault.arg.pagefault.address & -PAGE, .src = (uintptr_t)source, .len = PAGE };
		CHECK(!ioctl(faults, UFFDIO_COPY, &copy) || errno == EEXIST);
	}
	return NULL;
}

PAIR(short_requests_wait_for_the_handler_of_a_userfaultfd, .processes = true, .by_process_id = true)
{
	enum { LARGE = 2 * MiB };
	uint8_t *memory = map_at(NULL, LARGE, ANONYMOUS, -1);
	int faults = syscall(SYS_userfaultfd, 0);
	struct end *e = END();

	if (faults < 0)
		cannot_run("userfaultfd is refused");
	OK(ioctl(faults, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }));
	OK(ioctl(faults, UFFDIO_REGISTER, &(struct uffdio_register){ .range = { (uintptr_t)memory, LARGE }, .mode = UFFDIO_REGISTER_MODE_MISSING }));
	OK(pthread_detach(start_thread(fills_missing_pages, (void *)(intptr_t)faults)));
	if (responder)
		e->mr = new_mr(e->buf = memory, LARGE, FULL_ACCESS);
	peers_can_talk(connect_to_peer(e));
	for (int i = 1; requester && i <= 2; i++) {
		memset(e->buf, 0, 8);
		DO(e, i == 1 ? IBV_WR_RDMA_READ : IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .remote = i * START);
		EQUAL(*(uint64_t *)e->buf, 7);
	}
	barrier();
}

static void removes(uint8_t *start) { OK(madvise(start, LENGTH, MADV_REMOVE)); }

PAIR(pages_that_are_removed_from_their_file_keep_their_bytes)
{
	at_each_end(removes, shared_file, has_zeros);
}

SOLO(the_addresses_that_were_unmapped_stay_free)
{
	uint8_t *memory = pages(SIZE);
	struct end *e = looped(memory, SIZE);

	for (size_t at = 0; at < SIZE; at += START)
		OK(munmap(memory + at, START));
	map_at(memory, SIZE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1);
	reads(e, SIZE, 1);
	writes_and_reads(e, SIZE, 2);
	untouched(memory, SIZE);
}

SOLO(a_region_follows_its_pages_to_a_new_address)
{
	uint8_t *memory = pages(SIZE), *elsewhere = pages(SIZE);
	struct end *e = looped(memory, SIZE);

	CHECK(mremap(memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
	map_at(memory, SIZE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1);
	reads(e, SIZE, 1);
	writes_and_reads(e, SIZE, 2);
	holds(elsewhere, SIZE, 2);

	CHECK(mremap(elsewhere, SIZE, START, 0) == elsewhere);
	reads(e, SIZE, 2);
	OK(munmap(elsewhere, START));
	reads(e, SIZE, 2);
	untouched(memory, SIZE);
}

SOLO(a_call_that_fails_changes_nothing)
{
	uint8_t *memory = pages(SIZE);
	struct end *e = looped(memory, SIZE);

	REFUSED(mmap(memory, SIZE, READ_WRITE, MAP_PRIVATE | MAP_FIXED, -1, 0) != MAP_FAILED, EBADF);
	REFUSED(mremap(memory, SIZE, LENGTH, MREMAP_MAYMOVE | MREMAP_FIXED, memory + START) != MAP_FAILED, EINVAL);
	REFUSED(!munmap(memory + 1, SIZE), EINVAL);
	REFUSED(!mprotect(memory, SIZE, 1 << 20), EINVAL);
	holds(memory, SIZE, 1);
	writes_and_reads(e, SIZE, 2);
	holds(memory, SIZE, 2);
}

SOLO(a_call_that_succeeds_keeps_errno)
{
	uint8_t *memory = pages(SIZE);

	looped(memory, SIZE);
	errno = EDOM;
	OK(mprotect(memory, SIZE, PROT_READ) || munmap(memory, SIZE));
	EQUAL(errno, EDOM);
}

SOLO(registered_pages_are_not_reclaimed)
{
	uint8_t *memory = pages(SIZE);
	struct end *e = looped(memory, SIZE);

	OK(madvise(memory, SIZE, MADV_FREE));
	madvise(memory, SIZE, MADV_PAGEOUT);
	reads(e, SIZE, 1);
}

static int mappings(void)
{
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	int count = 0;

	for (int c; (c = getc(maps)) != EOF;)
		count += c == '\n';
	fclose(maps);
	return count;
}

SOLO(regions_that_overlap_share_the_old_pages_until_the_last_goes)
{
	struct end *e = END(.size = SIZE);
	int before = 0;

	join(e, END());
	for (int round = 0; round < 50; round++) {
		uint8_t *memory = pages(SIZE);
		struct ibv_mr *whole = new_mr(memory, SIZE, FULL_ACCESS), *inner = new_mr(memory + START + 1, 5000, FULL_ACCESS);

		OK(munmap(memory, SIZE));
		e->peer.addr = (uintptr_t)inner->addr, e->peer.rkey = whole->rkey;
		writes_and_reads(e, 5000, round);
		OK(ibv_dereg_mr(whole));
		e->peer.rkey = inner->rkey;
		reads(e, 5000, round);
		OK(ibv_dereg_mr(inner));
		before = before ?: mappings();
	}
	CHECK(mappings() < before + 10);
}

SOLO(a_new_region_at_the_same_address_has_the_new_pages)
{
	uint8_t *memory = pages(LENGTH);
	struct end *old = looped(memory, LENGTH);

	writes_and_reads(old, LENGTH, 2);
	unmaps(memory);
	struct end *new = looped(memory, LENGTH);
	unmaps(memory);
	reads(old, LENGTH, 2);
	reads(new, LENGTH, 1);
}

static uint32_t window(struct end *e)
{
	struct ibv_mw *mw = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = { 7, IBV_SEND_SIGNALED, { e->mr, (uintptr_t)e->buf, SIZE, REMOTE_ACCESS } };

	OK(ibv_bind_mw(e->qp, mw, &bind));
	succeeds(e->cq, 7);
	return mw->rkey;
}

PAIR(windows_keep_the_pages_whenever_they_are_bound)
{
	struct end *e = connect_to_peer(with_buffer(END(), pages(SIZE), SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));

	if (responder) {
		uint32_t early = window(e);
		maps_over(e->buf + START);
		oob_send(early), oob_send(window(e));
	}
	for (int seed = 1; requester && seed <= 2; seed++) {
		e->peer.rkey = oob_recv();
		reads(e, SIZE, seed);
		writes_and_reads(e, SIZE, seed + 1);
	}
	barrier();
	if (responder)
		has_zeros(e->buf + START);
}

SOLO(shared_pages_stay_those_of_their_file)
{
	int file = new_file(SIZE), id = shmget(IPC_PRIVATE, SIZE, 0600);
	uint8_t *memory = map_at(NULL, SIZE, MAP_SHARED, file), *twin = map_at(NULL, SIZE, MAP_SHARED, file);
	uint8_t *segment = shmat(id, NULL, 0), *segment_twin = shmat(id, NULL, 0);

	OK(shmctl(id, IPC_RMID, NULL));
	struct end *e = looped(memory, SIZE), *other = looped(segment, SIZE);
	OK(madvise(memory, SIZE, MADV_DONTNEED));
	OK(munmap(memory, SIZE) || shmdt(segment));
	writes_and_reads(e, SIZE, 2), writes_and_reads(other, SIZE, 3);
	holds(twin, SIZE, 2), holds(segment_twin, SIZE, 3);
}

PAIR(pages_can_be_given_away_and_protected_under_traffic)
{
	for (int round = 0; round < 12; round++) {
		struct end *e = connected(kinds[round % 2]());
		for (int seed = 2; requester && !oob_readable(); seed++) {
			writes_and_reads(e, seed % 2 ? SIZE : 8, seed);
			if (seed == 2)
				oob_send(0);
		}
		if (responder)
			oob_recv();
		for (size_t at = 0; responder && at < SIZE; at += START) {
			OK(mprotect(e->buf + at, START, at % LENGTH ? PROT_NONE : PROT_READ));
			OK(mprotect(e->buf + at, START, READ_WRITE));
			map_at(e->buf + at, START, ANONYMOUS | MAP_FIXED, -1);
			usleep(100);
		}
		barrier();
		barrier();
		if (responder)
			untouched(e->buf, SIZE);
	}
}

SOLO(a_child_may_unmap_what_its_parent_has_registered)
{
	uint8_t *memory = pages(SIZE);
	struct end *e = looped(memory, SIZE);
	pid_t child = fork();

	if (!child)
		_exit(munmap(memory, SIZE));
	exits_cleanly(child);
	writes_and_reads(e, SIZE, 2);
	holds(memory, SIZE, 2);
}

/* The log */

static int stale_lines(int log)
{
	char text[4096] = "", *at = text;
	int count = 0;

	CHECK(pread(log, text, sizeof text - 1, 0) >= 0);
	while ((at = strstr(at, "stale registration")))
		count++, at++;
	CHECK(!count || strstr(text, "memory that was mapped over after it was registered"));
	return count;
}

PAIR(the_owner_names_the_mistake_once, .processes = true)
{
	int log = memfd_create("stderr", 0), file = new_file(SIZE), old = dup(STDERR_FILENO);
	struct end *e = connected(map_at(NULL, SIZE, MAP_SHARED, file));

	EQUAL(dup2(log, STDERR_FILENO), STDERR_FILENO);
	for (int step = 0; step < 4; step++) {
		if (responder && step == 0)
			OK(mprotect(e->buf, SIZE, PROT_READ));
		else if (responder)
			map_at(e->buf, SIZE, MAP_FIXED | (step == 1 ? MAP_SHARED : MAP_PRIVATE), file);
		barrier();
		if (requester)
			writes_and_reads(e, SIZE, step);
		barrier();
		if (responder && step >= 2)
			UNTIL(stale_lines(log));
		until_the_device_sleeps();
		EQUAL(stale_lines(log), responder && step >= 2);
	}
	dup2(old, STDERR_FILENO);
}

/* Peers can write the key slots, in which the owner publishes each key's range. */
PAIR(a_peer_that_scribbles_on_key_slots_cannot_redirect_the_owner, .processes = true, .shared_memory = true)
{
	uint8_t *memory = pages(2 * SIZE), *bystander = memory + SIZE;
	struct end *e = CONNECTED(), *own = looped(memory, SIZE);

	peers_can_talk(e);
	if (responder) {
		maps_over(own->buf + START);
		oob_send((uintptr_t)memory), oob_send((uintptr_t)own->buf), oob_send((uintptr_t)bystander);
	} else {
		uint64_t first = oob_recv(), second = oob_recv(), wrong = oob_recv();
		FILE *maps = MADE(fopen("/proc/self/maps", "r"));
		unsigned long start, end, offset;
		int changed = 0;

		/* Every mention of the two regions' addresses is changed, and so is the length beside it. */
		for (char line[1024]; fgets(line, sizeof line, maps);) {
			if (sscanf(line, "%lx-%lx rw-s %lx", &start, &end, &offset) != 3 || offset || !strstr(line, "memfd:softverbs"))
				continue;
			for (uint64_t *word = (uint64_t *)start + 1; word < (uint64_t *)end; word++)
				if (*word == first || *word == second)
					changed++, *word = *word == first ? wrong : 8, word[-1] = word[-1] == SIZE ? 1 << 30 : word[-1];
		}
		CHECK(changed >= 4);
	}
	barrier();
	if (responder) {
		fill(own->buf, START, 2);
		DO(own, IBV_WR_RDMA_WRITE, .length = START);
		holds(memory, START, 2);
		DO(own, IBV_WR_RDMA_READ, .length = SIZE);
		FAILS(own, IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE, .length = 8, .remote = SIZE);
		untouched(bystander, SIZE);
	}
	barrier();
}
