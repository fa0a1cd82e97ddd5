/* soak SEED WORKERS KILLS SECONDS: ends after so many kills or so much time, in a network namespace
 * of its own. The seed fixes each process's choices, but not the schedule. */
#include "soak.h"

#include <dirent.h>
#include <sys/prctl.h>

/* The most kills and seconds between two calms. */
enum { STORM = 100, STORM_SECONDS = 30 };

struct board *board;
__thread int side = -1;

static uint64_t rolls;
static unsigned kills, stops, freezes, departures;

static struct worker {
	pid_t pid;
	/* What it has been told, or has had done to it. */
	enum order fate;
	double deadline, resumption;
	/* It is left alone until it has had so many successes. */
	unsigned ripeness;
} workers[MOST_WORKERS];

uint64_t mix(uint64_t value)
{
	value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
	value = (value ^ value >> 27) * 0x94d049bb133111eb;
	return value ^ value >> 31;
}

void seed_rolls(uint64_t seed)
{
	rolls = mix(seed);
}

uint32_t roll(uint32_t limit)
{
	return mix(rolls += 0x9e3779b97f4a7c15) % limit;
}

bool is_wired(int seat)
{
	return seat % 5 == 4 || (seat == 1 && board->workers > 7);
}

/* These are never killed, so they show what the deaths of others add up to. */
static bool is_survivor(int seat)
{
	return seat <= board->workers / 4;
}

int count_lines(const char *path, const char *text)
{
	FILE *file = MADE(fopen(path, "r"));
	char line[1024];
	int count = 0;

	while (fgets(line, sizeof line, file))
		count += !!strstr(line, text);
	fclose(file);
	return count;
}

int count_entries(const char *path)
{
	DIR *directory = MADE(opendir(path));
	int count = -2;

	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void start(int seat)
{
	struct seat *s = &board->seats[seat];

	for (int other = 0; other < board->workers; other++)
		s->cards[other] = 0;
	s->polls_until = 0;
	s->order = s->successes = s->datagram_qpn = 0;
	uint32_t life = ++s->life;
	workers[seat] = (struct worker){ .ripeness = roll(16) ? roll(40) : 0 };
	CHECK((workers[seat].pid = fork()) >= 0);
	if (!workers[seat].pid)
		work(seat, life);
}

static void give(int seat, enum order order)
{
	workers[seat].fate = order;
	workers[seat].deadline = now() + PATIENCE;
	board->seats[seat].life += order == DIE;
	board->seats[seat].order = order;
}

static _Noreturn void hung(int seat, const char *what)
{
	const char *softverbs = getenv("SOFTVERBS");
	pid_t child = softverbs ? fork() : -1;

	if (!child)
		_exit(execl(softverbs, softverbs, "ps", NULL));
	if (child > 0)
		waitpid(child, NULL, 0);
	fail("worker %d (process %d) does not %s", seat, workers[seat].pid, what);
}

static void heed(int seat, int status, bool replaces)
{
	struct worker *w = &workers[seat];

	if (WIFSTOPPED(status) && board->seats[seat].freeze) {
		w->fate = NO_ORDER;
		return;
	}
	if (WIFSTOPPED(status)) {
		w->resumption = now() + roll(roll(8) ? 3000 : 50000) / 1e6;
		return;
	}
	if (w->fate == DIE && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
		kills++;
	else if (w->fate == LEAVE && !status)
		departures++;
	else
		fail("worker %d (process %d) ended with status %#x", seat, w->pid, status);
	*w = (struct worker){ 0 };
	if (replaces)
		start(seat);
}

/* Deals with those that have ended or stopped, and lets those go on whose time has come. */
static void attend(bool replaces)
{
	int status, seat;

	usleep(300);
	for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
		for (seat = 0; seat < board->workers && workers[seat].pid != pid;)
			seat++;
		if (seat < board->workers)
			heed(seat, status, replaces);
		else if (status)
			fail("the child of a dead worker ended with status %#x", status);
	}
	for (seat = 0; seat < board->workers; seat++) {
		struct worker *w = &workers[seat];
		if (w->resumption && now() > w->resumption) {
			bool dies = replaces && !is_survivor(seat) && board->calm % 2 == 0 && !roll(4);
			w->resumption = w->fate = 0;
			stops++;
			if (dies)
				give(seat, DIE);
			OK(kill(w->pid, dies ? SIGKILL : SIGCONT));
		}
		if (w->fate && now() > w->deadline)
			hung(seat, "obey");
	}
}

/* A worker that is told to die or stop sets a timer, so that the signal finds it at work. */
static void do_harm(void)
{
	int seat = roll(board->workers), choice = roll(32);
	struct worker *w = &workers[seat];

	if (w->fate || board->seats[seat].successes < w->ripeness)
		return;
	if (is_survivor(seat) ? choice == 0 : choice < 6) {
		give(seat, STOP);
	} else if (!is_survivor(seat)) {
		give(seat, choice == 6 ? LEAVE : DIE);
		if (choice > 27)
			OK(kill(w->pid, SIGKILL));
	}
}

static void until_all_have_obeyed(void)
{
	for (int seat = 0; seat < board->workers; seat++)
		while (workers[seat].fate)
			attend(true);
}

static void demand_progress(const char *what)
{
	/* Only what they do from now on counts. */
	unsigned calm = board->calm += 2;
	double deadline = now() + PATIENCE;

	for (int seat = 0; seat < board->workers; seat++)
		for (; !board->seats[seat].freeze && board->seats[seat].calm != calm; attend(true))
			if (now() > deadline)
				hung(seat, what);
}

/* Up to a third of the workers stop at their work, and stay stopped until the others have done without them. */
static void freeze_some(void)
{
	for (int count = 1 + roll((board->workers + 2) / 3); count--;) {
		int seat = roll(board->workers);
		if (board->seats[seat].freeze)
			continue;
		board->seats[seat].freeze = board->calm + 2;
		give(seat, STOP);
	}
	until_all_have_obeyed();
	demand_progress("get on while others are stopped");
	for (int seat = 0; seat < board->workers; seat++) {
		if (!atomic_exchange(&board->seats[seat].freeze, 0))
			continue;
		OK(kill(workers[seat].pid, SIGCONT));
		freezes++;
	}
}

static void be_calm(void)
{
	board->calm++;
	until_all_have_obeyed();
	demand_progress("reach all others");
	freeze_some();
}

static void dismiss(void)
{
	int status;

	for (int seat = 0; seat < board->workers; seat++)
		give(seat, LEAVE);
	for (int seat = 0; seat < board->workers; seat++)
		while (workers[seat].pid)
			attend(false);
	while (wait(&status) > 0)
		EQUAL(status, 0);
	UNTIL(!count_lines("/proc/self/net/unix", "@softverbs/"));
	EQUAL(count_lines("/proc/self/net/udp", ": "), 0);
}

int main(int argc, char **argv)
{
	CHECK(argc == 5);
	board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(board != MAP_FAILED);
	seed_rolls(board->seed = strtoull(argv[1], NULL, 10));
	board->workers = atoi(argv[2]);
	CHECK(board->workers >= 2 && board->workers <= MOST_WORKERS);
	unsigned wanted = strtoul(argv[3], NULL, 10);
	double begun = now(), deadline = begun + atof(argv[4]), reported = begun;

	OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
	for (int seat = 0; seat < board->workers; seat++)
		start(seat);
	for (;; board->calm++) {
		unsigned until = kills + STORM < wanted ? kills + STORM : wanted;
		for (double end = now() + STORM_SECONDS; kills < until && now() < deadline && now() < end; attend(true))
			do_harm();
		be_calm();
		if (kills >= wanted || now() >= deadline)
			break;
		if (now() > reported + 10)
			dprintf(STDOUT_FILENO, "%u kills after %.0f s\n", kills, (reported = now()) - begun);
	}
	demand_progress("reach all others in the end");
	dismiss();

	atomic_ullong *t = board->tallies;
	printf("%u kills, %u stops, %u audited exits and %llu forks in %.0f s\n", kills, stops, departures, t[FORKS],
	       now() - begun);
	printf("%llu requests (%llu on the wire, %llu in streams) moved %llu MB over %llu connections\n", t[OPERATIONS],
	       t[ON_WIRE], t[IN_STREAMS], t[BYTES] / 1000000, t[CONNECTIONS] / 2);
	printf("in mid-flight: %llu destructions, %llu deregistrations, %llu resizes, %llu unmappings, %llu protections\n",
	       t[DESTRUCTIONS], t[DEREGISTRATIONS], t[RESIZES], t[UNMAPPINGS], t[PROTECTIONS]);
	printf("%u workers stayed stopped, while %llu connections to them were served and %llu destroyed\n", freezes,
	       t[SERVED_BY_FROZEN], t[DROPPED_FROZEN]);
	/* A short run need not have met every kind of event, but it must have carried something. */
	CHECK(t[OPERATIONS] > t[ON_WIRE] && (t[ON_WIRE] || board->workers < 5));
}
