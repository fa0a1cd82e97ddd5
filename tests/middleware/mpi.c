/* Point-to-point, collective and one-sided traffic between up to twelve ranks. Every result is checked. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* In longs. The last is large enough for the rendezvous protocols. */
enum { LARGE = 128 * 1024 };
static const int counts[] = { 1, 100, 2000, LARGE };
static long out[LARGE], in[LARGE];
static int rank, size;

static void expect(const char *what, long actual, long expected)
{
	if (actual == expected)
		return;
	fprintf(stderr, "rank %d: %s gave %ld, not %ld\n", rank, what, actual, expected);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Element `at` of the message that `sender` makes in `round`. */
static long value(int sender, int round, int at)
{
	return (sender + 1) * 1000000007L + round * 1000003L + at;
}

static void fill(int round, int count)
{
	for (int at = 0; at < count; at++)
		out[at] = value(rank, round, at);
}

static void check(const char *what, const long *data, int sender, int round, int count)
{
	for (int at = 0; at < count; at++)
		expect(what, data[at], value(sender, round, at));
}

static void point_to_point(int count)
{
	for (int step = 1; step < size; step++) {
		int to = (rank + step) % size, from = (rank + size - step) % size;

		fill(step, count);
		MPI_Sendrecv(out, count, MPI_LONG, to, step, in, count, MPI_LONG, from, step, MPI_COMM_WORLD,
			     MPI_STATUS_IGNORE);
		check("MPI_Sendrecv", in, from, step, count);
	}
}

static void allreduce(int count)
{
	fill(0, count);
	MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (int at = 0; at < count; at++) {
		long sum = 0;

		for (int sender = 0; sender < size; sender++)
			sum += value(sender, 0, at);
		expect("MPI_Allreduce", in[at], sum);
	}
}

static void put_and_get(int count)
{
	int right = (rank + 1) % size, left = (rank + size - 1) % size;
	long *exposed = calloc(count, sizeof(long));
	MPI_Win window;

	MPI_Win_create(exposed, count * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	fill(count, count);
	MPI_Win_fence(0, window);
	MPI_Put(out, count, MPI_LONG, right, 0, count, MPI_LONG, window);
	MPI_Win_fence(0, window);
	check("MPI_Put", exposed, left, count, count);
	MPI_Get(in, count, MPI_LONG, left, 0, count, MPI_LONG, window);
	MPI_Win_fence(0, window);
	check("MPI_Get", in, (left + size - 1) % size, count, count);
	MPI_Win_free(&window);
	free(exposed);
}

/* All draw tickets from a counter at rank 0. Each number must be drawn once. */
static void atomics(void)
{
	enum { DRAWS = 5 };
	long counter = 0, one = 1, ticket, drawn = 0, all;
	MPI_Win window;

	MPI_Win_create(&counter, sizeof counter, sizeof counter, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_lock_all(0, window);
	for (int draw = 0; draw < DRAWS; draw++) {
		MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window);
		MPI_Win_flush(0, window);
		drawn += 1L << ticket;
	}
	MPI_Win_unlock_all(window);
	MPI_Allreduce(&drawn, &all, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	expect("MPI_Fetch_and_op", all, (1L << DRAWS * size) - 1);
	MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
		point_to_point(counts[i]);
		allreduce(counts[i]);
		put_and_get(counts[i]);
	}
	atomics();
	printf("rank %d of %d is right\n", rank, size);
	return MPI_Finalize();
}
