/* Buffers and requests for the cases in which a region must keep its pages. */
#pragma once
#include "../harness/fixture.h"

#define PAGE ((size_t)getpagesize())
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

/* The middle of a buffer is unmapped or replaced. It is aligned for any page size. */
enum { SIZE = 256 * KiB, START = 64 * KiB, LENGTH = 128 * KiB };

static inline uint8_t *map_at(void *start, size_t length, int flags, int file)
{
	uint8_t *mapped = mmap(start, length, READ_WRITE, flags, file, 0);
	CHECK(mapped != MAP_FAILED && (!start || mapped == start));
	return mapped;
}

static inline int new_file(size_t size)
{
	int file = memfd_create("pages", 0);
	OK(ftruncate(file, size));
	return file;
}

/* Gives an end another buffer, which holds payload 1. */
static inline struct end *with_buffer(struct end *e, void *buffer, size_t size, unsigned access)
{
	fill(buffer, size, 1);
	e->mr = new_mr(e->buf = buffer, size, access);
	return e;
}

static inline struct end *looped(void *buffer, size_t size)
{
	struct end *from = END(.size = size);
	join(from, with_buffer(END(), buffer, size, FULL_ACCESS));
	return from;
}

/* The peer's region holds this payload. */
static inline void reads(struct end *e, size_t size, uint64_t seed)
{
	memset(e->buf, 0, size);
	DO(e, IBV_WR_RDMA_READ, .length = size);
	holds(e->buf, size, seed);
}

static inline void writes_and_reads(struct end *e, size_t size, uint64_t seed)
{
	fill(e->buf, size, seed);
	DO(e, IBV_WR_RDMA_WRITE, .length = size);
	reads(e, size, seed);
}

static inline struct end *connected(void *buffer)
{
	return connect_to_peer(with_buffer(END(), buffer, SIZE, FULL_ACCESS));
}
