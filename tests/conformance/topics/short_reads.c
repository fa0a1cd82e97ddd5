/* Streams of short reads, which the engine of a sleeping target executes. */
#include "../harness/streams.h"

#define STREAM .processes = true, .shared_memory = true

/* The word lies apart from the slot that its old value goes to. */
enum { WORD = 4 * KiB };

/* As DO, but it never sleeps, so that the requests follow each other closely. */
static enum ibv_wc_status at_once(struct end *e, struct op op)
{
	struct ibv_wc wc;

	OK(try_post(e, op));
	SPIN_UNTIL(ibv_poll_cq(e->cq, 1, &wc));
	return wc.status;
}

static uint64_t read_word(struct end *e)
{
	EQUAL(at_once(e, OP(IBV_WR_RDMA_READ, .length = 8, .remote = WORD)), IBV_WC_SUCCESS);
	return *(uint64_t *)e->buf;
}

/* Takes the word from `count` to the next number. A late answer to an earlier read would show. */
static void count_on(struct end *e, uint64_t count)
{
	EQUAL(read_word(e), count);
	EQUAL(at_once(e, OP(IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .remote = WORD, .compare_add = 1)), IBV_WC_SUCCESS);
	EQUAL(read_word(e), count + 1);
}

PAIR(reads_of_every_short_length_bring_what_was_last_written, STREAM)
{
	enum { LONGEST = 300, PATTERN = 8 * KiB, SPAN = 512, GAP = 16 };
	struct end *e = CONNECTED();
	uint64_t random = 1;

	for (int round = 0; requester && round < 8; round++) {
		fill(e->buf + PATTERN, SPAN, round);
		EQUAL(at_once(e, OP(IBV_WR_RDMA_WRITE, .length = SPAN, .local = PATTERN)), IBV_WC_SUCCESS);
		for (uint32_t length = 2; length <= LONGEST; length++) {
			uint32_t start = random_below(&random, SPAN - length), first = 1 + random_below(&random, length - 1);
			struct ibv_sge sges[] = { part(e->mr, 0, first), part(e->mr, first + GAP, length - first) };

			memset(e->buf, 0, LONGEST + 2 * GAP);
			EQUAL(at_once(e, OP(IBV_WR_RDMA_READ, .sges = sges, .num_sge = 2, .remote = start)), IBV_WC_SUCCESS);
			CHECK(!memcmp(e->buf, e->buf + PATTERN + start, first) && !e->buf[first]);
			CHECK(!memcmp(e->buf + first + GAP, e->buf + PATTERN + start + first, length - first));
			CHECK(!e->buf[length + GAP]);
		}
	}
	barrier();
}

PAIR(reads_bring_the_latest_value_wherever_the_target_is_stopped, STREAM)
{
	struct end *e = CONNECTED();
	uint64_t count = 0;

	if (responder) {
		while (oob_recv())
			stop_the_device_soon();
		EQUAL(*(uint64_t *)(e->buf + WORD), oob_recv());
		return;
	}
	FOR_ROUNDS(round, 16, 400) {
		for (int i = 0; i < WARM_AGAIN / 2; i++)
			count_on(e, count++);
		oob_send(true);
		SPIN_UNTIL((count_on(e, count++), count % 16 == 0 && peer_has_stopped()));
		for (int i = 0; i < 8; i++)
			count_on(e, count++);
		continue_peer();
	}
	oob_send(false);
	oob_send(count);
}

/* The pages are protected unseen, so that a late access by the target's engine would crash it. */
PAIR(a_stream_fails_once_its_region_is_deregistered, STREAM)
{
	for (int round = 0; round < 8; round++) {
		struct end *e = CONNECTED();
		struct op op = OP(IBV_WR_RDMA_READ, .length = 8);
		enum ibv_wc_status status;

		if (responder) {
			oob_recv();
			OK(ibv_dereg_mr(e->mr));
			OK(UNSEEN_MPROTECT(e->buf, WORD, PROT_NONE));
			continue;
		}
		for (int i = 0; i < 4 * WARM_AGAIN; i++)
			EQUAL(at_once(e, op), IBV_WC_SUCCESS);
		oob_send(0);
		SPIN_UNTIL((status = at_once(e, op)));
		EQUAL(status, IBV_WC_REM_ACCESS_ERR);
	}
	barrier();
}

static struct end *connected_on(void *buffer)
{
	struct end *e = END();

	if (responder) {
		OK(ibv_dereg_mr(e->mr));
		e->mr = new_mr(e->buf = buffer, 2 * WORD, FULL_ACCESS);
	}
	return connect_to_peer(e);
}

PAIR(a_stream_reaches_pages_that_were_given_a_protection_key_unseen, STREAM)
{
	uint8_t *buffer = pages(2 * WORD);

	OK(syscall(SYS_pkey_mprotect, buffer, 2 * WORD, PROT_READ | PROT_WRITE, new_protection_key()));
	struct end *e = connected_on(buffer);

	for (int count = 0; requester && count < WARM; count++)
		count_on(e, count);
	barrier();
}

PAIR(a_target_survives_the_truncation_of_a_file_that_is_being_read, STREAM)
{
	int file = memfd_create("region", 0);

	OK(ftruncate(file, 2 * WORD));
	struct end *e = connected_on(mmap(NULL, 2 * WORD, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
	enum ibv_wc_status status;

	if (responder) {
		oob_recv();
		OK(ftruncate(file, 0));
		return barrier();
	}
	for (int i = 0; i < WARM; i++)
		read_word(e);
	oob_send(0);
	SPIN_UNTIL((status = at_once(e, OP(IBV_WR_RDMA_READ, .length = 8))));
	EQUAL(status, IBV_WC_REM_ACCESS_ERR);
	barrier();
}
