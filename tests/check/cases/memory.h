#include <malloc.h>

enum { LARGE = 1 << 20 };

static void map_again(char *at, size_t size)
{
	MUST(mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == at);
}

/* Reads into `at`. A stale registration leaves it alone. The correct program keeps the old region, as
 * a cache would, and makes a new one. */
static void read_into(char *at, struct ibv_mr *mr)
{
	memset(at, 'n', 8), memset(other.buf, 'r', 8);
	mr = wrong ? mr : region(at, 8, ALL);
	MUST(!post_rdma(&e, IBV_WR_RDMA_READ, (struct ibv_sge){ (uintptr_t)at, 8, mr->lkey }, other.buf, other.mr->rkey));
	COMPLETES();
	MUST(*at == (wrong ? 'n' : 'r'));
}

CHECK_CASE(read_after_mmap_over_it, "error[stale-registration]", "was mapped over")
{
	looped(IBV_QPT_RC); // @registered
	pages(e.buf, REGION); // @mapped over
	read_into(e.buf, e.mr); // @posted
}

CHECK_CASE(read_after_madvise, "error[stale-registration]", "was discarded")
{
	looped(IBV_QPT_RC);
	MUST(!madvise(e.buf, REGION, MADV_DONTNEED)); // @discarded
	read_into(e.buf, e.mr); // @posted
}

CHECK_CASE(read_after_mremap, "error[stale-registration]", "was remapped")
{
	looped(IBV_QPT_RC);
	MUST(mremap(e.buf, REGION, REGION, MREMAP_MAYMOVE | MREMAP_FIXED, pages(NULL, REGION)) != MAP_FAILED); // @remapped
	map_again(e.buf, REGION);
	read_into(e.buf, e.mr); // @posted
}

CHECK_CASE(read_after_free_of_a_large_block, "error[stale-registration]", "was freed")
{
	looped(IBV_QPT_RC);
	mallopt(M_MMAP_THRESHOLD, LARGE / 2);
	char *block = malloc(LARGE);
	struct ibv_mr *mr = region(block, LARGE, ALL); // @registered
	char *page = (char *)((uintptr_t)(block + LARGE / 2) & -REGION);
	free(block); // @freed
	pages(page, REGION);
	read_into(page, mr); // @posted
}

CHECK_CASE(read_after_the_heap_has_shrunk, "error[stale-registration]", "was freed")
{
	looped(IBV_QPT_RC);
	mallopt(M_MMAP_THRESHOLD, 16 * LARGE);
	/* Small blocks now come from the hole that this leaves, and not from above the large one. */
	char *room = malloc(LARGE), *fence = malloc(LARGE), *block = malloc(4 * LARGE);
	free(room);
	struct ibv_mr *mr = region(block, 4 * LARGE, ALL);
	uintptr_t before = (uintptr_t)block;
	free(block); // @freed
	MUST(fence && (uintptr_t)(block = malloc(4 * LARGE)) == before);
	read_into(block + 2 * LARGE, mr); // @posted
}

CHECK_CASE(read_after_realloc, "error[stale-registration]", "was reallocated")
{
	looped(IBV_QPT_RC);
	mallopt(M_MMAP_THRESHOLD, LARGE / 2);
	char *block = malloc(2 * LARGE);
	struct ibv_mr *mr = region(block, 2 * LARGE, ALL);
	char *page = (char *)((uintptr_t)(block + 3 * LARGE / 2) & -REGION);
	MUST(realloc(block, LARGE)); // @reallocated
	pages(page, REGION);
	read_into(page, mr); // @posted
}

/* Here the correct program goes on with the same region: free keeps the pages of a small block. */
CHECK_CASE(read_after_free_that_keeps_the_pages, "error[stale-registration]", "was freed")
{
	looped(IBV_QPT_RC);
	mallopt(M_MMAP_THRESHOLD, LARGE / 2);
	size_t size = wrong ? LARGE : 64;
	char *block = malloc(size);
	struct ibv_mr *mr = region(block, size, ALL);
	free(block); // @freed
	MUST(wrong || malloc(size) == mr->addr);
	MUST(!post_rdma(&e, IBV_WR_RDMA_WRITE, part(mr, 0, 8), other.buf, other.mr->rkey)); // @posted
	COMPLETES();
}

CHECK_CASE(read_beside_and_into_a_hole, "error[stale-registration]", "was unmapped")
{
	looped(IBV_QPT_RC);
	char *buf = pages(NULL, 3 * REGION);
	struct ibv_mr *mr = region(buf, 3 * REGION, ALL);
	MUST(!munmap(buf, REGION) && !munmap(buf + 2 * REGION, REGION)); // @unmapped
	*other.buf = 'r';
	MUST(!post_rdma(&e, IBV_WR_RDMA_READ, part(mr, REGION, REGION), other.buf, other.mr->rkey));
	COMPLETES();
	MUST(buf[REGION] == 'r');
	MUST(!post_rdma(&e, IBV_WR_RDMA_READ, part(mr, 2 * REGION - 8 + wrong, 8), other.buf, other.mr->rkey)); // @posted
	COMPLETES();
}

/* The pages of a file stay the same, however often they are dropped and mapped again. */
CHECK_CASE(shared_pages_mapped_again, "error[stale-registration]", "was unmapped")
{
	looped(IBV_QPT_RC);
	int fd = memfd_create("pages", 0);
	MUST(!ftruncate(fd, REGION));
	char *buf = mmap(NULL, REGION, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	struct ibv_mr *mr = region(buf, REGION, ALL);
	MUST(!madvise(buf, REGION, MADV_DONTNEED));
	MUST(!munmap(buf, REGION)); // @unmapped
	MUST(mmap(buf, REGION, PROT_READ | PROT_WRITE, MAP_FIXED | (wrong ? MAP_PRIVATE : MAP_SHARED), fd, 0) == buf);
	*buf = 0, *other.buf = 'r'; /* A private mapping shows the file's page until it is written to. */
	MUST(!post_rdma(&e, IBV_WR_RDMA_READ, part(mr, 0, 8), other.buf, other.mr->rkey)); // @posted
	COMPLETES();
	MUST(*buf == (wrong ? 0 : 'r'));
}

static void responder_maps_over_its_buffer(void)
{
	if (!requester)
		pages(e.buf, REGION);
	if (!wrong)
		e.mr = region(e.buf, REGION, ALL);
	memset(e.buf, requester ? 'r' : 'n', 8);
	introduce();
}

CHECK_CASE(write_into_the_peers_old_pages, "error[stale-registration]", "RDMA write reaches memory")
{
	connected(IBV_QPT_RC); // @registered
	responder_maps_over_its_buffer(); // @mapped over
	transfer(IBV_WR_RDMA_WRITE, 8, 0, "SUCCESS"); // @posted
	meet();
	MUST(*e.buf == (wrong && !requester ? 'n' : 'r'));
}

CHECK_CASE(receive_into_old_pages, "error[stale-registration]", "receive into memory")
{
	connected(IBV_QPT_RC);
	responder_maps_over_its_buffer(); // @mapped over
	if (!requester)
		MUST(!post_recv(&e, part(e.mr, 0, 8))); // @posted
	else
		MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED));
	COMPLETES();
	MUST(*e.buf == (wrong && !requester ? 'n' : 'r'));
}

CHECK_CASE(changed_before_the_completion, "error[changed-in-flight]", "byte 5000, from 0x00 to 0x78")
{
	connected(IBV_QPT_RC);
	MUST(!post_recv(&e, part(e.mr, 8192, 8192)));
	meet();
	if (requester) {
		MUST(!post_send(&e, part(e.mr, 0, 8192), IBV_SEND_SIGNALED)); // @posted
		e.buf[5000 + !wrong * 3192] = 'x';
		COMPLETES();
		e.buf[0] = 'y';
	}
}

/* Nothing is signaled. The correct program waits for the reply. */
CHECK_CASE(changed_before_the_reply, "error[changed-in-flight]", "changed before its completion")
{
	connected(IBV_QPT_RC);
	MUST(!post_recv(&e, part(e.mr, 100, 8)) && !post_recv(&e, part(e.mr, 200, 8)));
	meet();
	if (requester)
		MUST(!post_send(&e, part(e.mr, 0, 8), 0)); // @posted
	if (!wrong)
		COMPLETES();
	++*e.buf;
	if (requester || !wrong)
		MUST(!post_send(&e, part(e.mr, 0, 8), 0)); // @noticed
}

/* The peer says by a socket that it has the message. The correct program hears it by an RDMA write. */
CHECK_CASE(changed_after_word_by_another_way, "warning[changed-in-flight]", "changed before its completion")
{
	connected(IBV_QPT_RC);
	MUST(!post_recv(&e, part(e.mr, 100, 8)));
	meet();
	if (requester)
		MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED)); // @posted
	else
		COMPLETES();
	if (!requester && !wrong)
		MUST(!post_rdma(&e, IBV_WR_RDMA_WRITE, part(e.mr, 8, 8), peer.buf + 200, peer.rkey));
	meet();
	++*e.buf;
	if (requester)
		COMPLETES();
}

CHECK_CASE(ring_of_writes_reused_early, "warning[changed-in-flight]", "this RDMA write changed")
{
	looped(IBV_QPT_RC);
	for (int i = 1; i <= 320; i++) {
		size_t slot = 8 * (i % (wrong ? 8 : 16));
		struct ibv_sge sge = part(e.mr, slot, 8);
		struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = i % 16 ? 0 : IBV_SEND_SIGNALED,
					  .wr.rdma = { (uintptr_t)other.buf, other.mr->rkey } }, *bad;
		e.buf[slot]++;
		MUST(!ibv_post_send(e.qp, &wr, &bad)); // @posted
		if (wr.send_flags)
			COMPLETES();
	}
}

CHECK_CASE(read_over_a_posted_receive, "warning[overlapping-buffers]", "RDMA read into memory")
{
	looped(IBV_QPT_RC);
	MUST(!post_recv(&e, part(e.mr, 0, 100))); // @earlier posted
	MUST(!post_rdma(&e, IBV_WR_RDMA_READ, part(e.mr, 100 - wrong, 8), other.buf, other.mr->rkey)); // @posted
	COMPLETES();
}

/* The correct program drains through ERR first, and gives the buffer to another QP. */
CHECK_CASE(buffer_moved_to_another_qp, "warning[overlapping-buffers]", "receive into memory")
{
	looped(IBV_QPT_RC);
	MUST(!post_recv(&e, part(e.mr, 0, 100))); // @earlier posted
	if (!wrong)
		MUST(!ibv_modify_qp(e.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE) && !post_send(&e, part(e.mr, 200, 8), 0));
	MUST(!post_recv(&other, part(e.mr, 0, 100))); // @posted
}

CHECK_CASE(receive_deregistered_before_it_is_filled, "error[deregistered-in-flight]", "still needed it")
{
	connected(IBV_QPT_RC);
	if (!requester)
		MUST(!post_recv(&e, part(e.mr, 0, 8)) && !post_recv(&e, part(e.mr, 8, 8))); // @receive posted
	if (!requester && wrong)
		MUST(!ibv_dereg_mr(e.mr)); // @deregistered
	meet();
	if (requester)
		MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED)); // @posted
	ends_as(requester ? "REM_OP_ERR" : "LOC_PROT_ERR");
	if (!wrong)
		MUST(!ibv_dereg_mr(e.mr));
}

CHECK_CASE(deregistered_before_the_poll, "warning[deregistered-in-flight]", "of its RDMA read is polled")
{
	looped(IBV_QPT_RC);
	MUST(!post_rdma(&e, IBV_WR_RDMA_READ, part(e.mr, 0, 8), other.buf, other.mr->rkey)); // @posted
	if (!wrong)
		COMPLETES();
	MUST(!ibv_dereg_mr(e.mr)); // @deregistered
}
