/* The soak. Workers do random checked operations with each other, each on one CQ and one SRQ, while a
 * director kills, stops and replaces them. They meet on a board in shared memory, where each change is
 * one store, so that it outlasts a kill. */
#pragma once
#include "../../conformance/harness/check.h"

#include <infiniband/verbs.h>

/* The soak runs at a low priority, and on a busy machine a worker may get no turn for long. */
#undef PATIENCE
#define PATIENCE 120

enum {
	MOST_WORKERS = 64,
	/* Far more than are made while any one is in use. */
	CARDS = 1 << 18,
};

/* One end of a connection, as the other end sees it. */
struct card {
	uint32_t worker, life, qpn, rkey;
	uint64_t addr;
	/* The serial number of the card that it has connected to. */
	atomic_uint partner;
	/* Set before anything is done that may fail the partner's requests. */
	atomic_bool is_closing;
	/* Its messages that take a receive. */
	atomic_uint posted, acknowledged;
};

enum order { NO_ORDER, DIE, STOP, LEAVE };

struct seat {
	/* Counts the processes that have had the seat. The last one is doomed once this has moved on. */
	atomic_uint life;
	atomic_uint order, datagram_qpn;
	/* Its successes in this life. */
	atomic_uint successes;
	/* The last calm in which it has reached every other worker. */
	atomic_uint calm;
	/* The calm throughout which it is to stay stopped, or 0. */
	atomic_uint freeze;
	/* The time until which it does nothing but poll. */
	_Atomic double polls_until;
	/* The serial number of its card for each other worker, or 0. */
	atomic_uint cards[MOST_WORKERS];
};

enum tally {
	OPERATIONS, BYTES, ON_WIRE, IN_STREAMS, CONNECTIONS, DESTRUCTIONS, DEREGISTRATIONS, RESIZES, UNMAPPINGS,
	PROTECTIONS, FORKS, SERVED_BY_FROZEN, DROPPED_FROZEN, TALLIES,
};

struct board {
	int workers;
	uint64_t seed;
	/* While it is odd, nobody does any harm, and all must make progress. */
	atomic_uint calm;
	atomic_uint last_serial;
	atomic_ullong tallies[TALLIES];
	struct seat seats[MOST_WORKERS];
	struct card cards[CARDS];
};

extern struct board *board;
/* This worker's seat, which a failed check prints. */
extern __thread int side;

uint64_t mix(uint64_t value);
/* A number below `limit`, from this process's sequence. */
uint32_t roll(uint32_t limit);
void seed_rolls(uint64_t seed);
/* Whether the worker in this seat uses only the wire. */
bool is_wired(int seat);
/* Never returns. */
void work(int seat, uint32_t life);
/* How many lines of a file, or entries of a directory, there are that hold `text`. */
int count_lines(const char *path, const char *text);
int count_entries(const char *path);
