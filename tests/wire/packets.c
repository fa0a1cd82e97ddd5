/* A QP on 127.0.0.1 whose peer is a plain socket of the same program, on 127.0.0.2. */
#include "../conformance/samples/rig.h"

#include <arpa/inet.h>
#include <sys/syscall.h>

enum { SEND_FIRST = 0, WRITE_ONLY = 10, READ = 12, ACK = 17, RESERVED = 21, CNP = 0x81 };
enum { ACKED = 0x1f, OUT_OF_SEQUENCE = 0x60, INVALID_REQUEST = 0x61, ACCESS_ERROR = 0x62 };
#define PAGE 4096

struct packet {
	unsigned char bytes[1200];
	size_t length;
};

static struct end e;
/* The middle one of three pages. */
static struct ibv_mr *target;
static int peer;

static struct sockaddr_in loopback(int host) { return (struct sockaddr_in){ AF_INET, htons(4791), { htonl(0x7f000000 + host) } }; }

static int socket_on(int host)
{
	struct sockaddr_in address = loopback(host);
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	MUST(!bind(fd, (struct sockaddr *)&address, sizeof address));
	return fd;
}

static void put(struct packet *p, uint64_t value, int size)
{
	while (size--)
		p->bytes[p->length++] = value >> 8 * size;
}

static struct packet request(int opcode, uint32_t psn)
{
	struct packet p = { .length = 0 };

	put(&p, (uint32_t)opcode << 24 | 0xffff, 4), put(&p, e.qp->qp_num, 4), put(&p, 1u << 31 | psn, 4);
	return p;
}

/* A request for `claimed` bytes at `offset` of the target, which carries `carried`. */
static struct packet rdma(int opcode, uint32_t psn, long offset, uint32_t claimed, uint32_t carried)
{
	struct packet p = request(opcode, psn);

	put(&p, (uintptr_t)target->addr + offset, 8), put(&p, target->rkey, 4), put(&p, claimed, 4);
	memset(p.bytes + p.length, 'x', carried);
	p.length += carried;
	return p;
}

static uint32_t crc(uint32_t sum, const unsigned char *bytes, size_t length)
{
	while (length--) {
		sum ^= *bytes++;
		for (int bit = 0; bit < 8; bit++)
			sum = sum >> 1 ^ (sum & 1 ? 0xedb88320 : 0);
	}
	return sum;
}

static struct packet sealed(struct packet p, int from)
{
	struct packet h = { .length = 0 };

	put(&h, -1, 8), put(&h, 0x45ff0000 + 32 + p.length, 4), put(&h, 0x4000, 4), put(&h, 0xff11ffff, 4);
	put(&h, 0x7f000000 + from, 4), put(&h, 0x7f000001, 4), put(&h, 4791, 2), put(&h, 4791, 2);
	put(&h, 12 + p.length, 2), put(&h, 0xffff, 2);
	p.bytes[4] = 0xff;
	put(&p, __builtin_bswap32(~crc(crc(~0u, h.bytes, h.length), p.bytes, p.length)), 4);
	p.bytes[4] = 0;
	return p;
}

static void emit(int fd, struct packet p)
{
	struct sockaddr_in to = loopback(1);

	MUST(sendto(fd, p.bytes, p.length, 0, (struct sockaddr *)&to, sizeof to) >= 0);
}

/* The syndrome of the acknowledgement that a request gets. */
static int answer(struct packet p)
{
	emit(peer, sealed(p, 2));
	MUST(readable(peer, 60000) && recv(peer, p.bytes, sizeof p.bytes, 0) == 20 && p.bytes[0] == ACK);
	return p.bytes[12];
}

static long counter(const char *name)
{
	FILE *file = fopen(say("/sys/class/infiniband/softverbs0/ports/1/hw_counters/port_rcv_%s", name), "r");
	long count;

	MUST(file && fscanf(file, "%ld", &count) == 1 && !fclose(file));
	return count;
}

/* A packet may be counted after its answer has left. */
static int reaches(const char *name, long count)
{
	for (double deadline = now() + PATIENCE; counter(name) < count && now() < deadline;)
		usleep(1000);
	return counter(name) == count;
}

static void reconnect(void)
{
	int tries = 0;

	/* A late packet of the last round can fail the QP on its way up. */
	do
		MUST(++tries < 1000 && !ibv_modify_qp(e.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE));
	while (bring_up(&e, 0x42));
	MUST(!post_recv(&e, part(target, 0, PAGE)));
}

static void is_zero(const char *bytes, size_t length)
{
	while (length--)
		MUST(!*bytes++);
}

static void dropped(void)
{
	struct packet good = rdma(WRITE_ONLY, 0, 0, 8, 8), bad;

	for (bad = good, bad.length = 0; bad.length < 28; bad.length++)
		emit(peer, bad);
	bad = sealed(good, 2), bad.bytes[30] ^= 1, emit(peer, bad);
	bad = good, bad.bytes[7] ^= 0x55, emit(peer, sealed(bad, 2));
	bad = good, bad.bytes[0] |= 0x20, emit(peer, sealed(bad, 2));
	bad = good, bad.bytes[3] = 1, emit(peer, sealed(bad, 2));
	emit(socket_on(3), sealed(good, 3));
	/* Packets are taken in order, so this answer comes after all of those were handled. */
	MUST(answer(rdma(WRITE_ONLY, 5, 0, 8, 8)) == OUT_OF_SEQUENCE);
	is_zero(target->addr, PAGE);
	MUST(answer(good) == ACKED && !memcmp(target->addr, "xxxxxxxx", 9));
	MUST(answer(rdma(WRITE_ONLY, 0, 8, 8, 8)) == ACKED && !memcmp(target->addr, "xxxxxxxx", 9));

	MUST(reaches("malformed", 28) && reaches("wrong_icrc", 1) && reaches("unknown_qp", 2));
	MUST(reaches("wrong_key", 1) && reaches("wrong_source", 1));
	MUST(reaches("out_of_sequence", 1) && reaches("duplicates", 1));
}

static void refused(void)
{
	struct packet wrong_key = rdma(WRITE_ONLY, 0, 0, 8, 8);
	wrong_key.bytes[23] ^= 1;
	struct {
		struct packet packet;
		int nak;
	} cases[] = {
		{ wrong_key, ACCESS_ERROR },
		{ rdma(WRITE_ONLY, 0, PAGE - 4, 8, 8), ACCESS_ERROR },
		{ rdma(WRITE_ONLY, 0, -4, 8, 8), ACCESS_ERROR },
		{ rdma(READ, 0, 0, 1u << 31, 0), ACCESS_ERROR },
		{ rdma(WRITE_ONLY, 0, PAGE - 4, 4, 8), INVALID_REQUEST },
		{ rdma(WRITE_ONLY, 0, 0, 1028, 1028), INVALID_REQUEST },
		{ request(SEND_FIRST, 0), INVALID_REQUEST },
		{ request(RESERVED, 0), INVALID_REQUEST },
	};
	long count = sizeof cases / sizeof *cases;

	for (int i = 0; i < count; i++) {
		reconnect();
		MUST(answer(cases[i].packet) == cases[i].nak);
		MUST(!strcmp(next(e.cq), "WR_FLUSH_ERR"));
	}
	is_zero(target->addr, PAGE);
	MUST(reaches("refused", count));
}

/* A read is carried out again for its duplicate, and by then its memory may be gone. */
static void unmapped(void)
{
	struct packet read = rdma(READ, 0, 0, 8, 0), response;

	emit(peer, sealed(read, 2));
	MUST(readable(peer, 60000) && recv(peer, response.bytes, sizeof response.bytes, 0) == 28);
	MUST(!syscall(SYS_mprotect, target->addr, (size_t)PAGE, PROT_NONE)); /* which no hook sees */
	MUST(answer(read) == ACCESS_ERROR);
}

/* A new QP's window is 32 packets. A timeout halves it, and a congestion notification does so again. */
static void congested(void)
{
	struct packet notification = request(CNP, 0), p;
	int count = 0;

	MUST(!post_send(&e, part(e.mr, 0, 8), IBV_SEND_SIGNALED));
	for (int copies = 0; copies < 2; copies++)
		MUST(readable(peer, 60000) && recv(peer, p.bytes, sizeof p.bytes, 0) > 0);
	put(&notification, 0, 8), put(&notification, 0, 8);
	emit(peer, sealed(notification, 2));
	MUST(reaches("congestion_notifications", 1) && counter("malformed") == 0);
	p = request(ACK, 0), put(&p, ACKED << 24 | 1, 4), emit(peer, sealed(p, 2));
	succeeds(e.cq);

	/* With no answer, the requester sends one window and then goes back to its first packet, PSN 1. */
	MUST(!post_send(&e, part(e.mr, 0, 40 * 1024), 0));
	for (int psn = 0; count < 2 || psn > 1; count = psn > count ? psn : count) {
		MUST(readable(peer, 60000) && recv(peer, p.bytes, sizeof p.bytes, 0) > 12);
		psn = p.bytes[11];
	}
	MUST(count == 8);
}

/* Requests with a right ICRC, and mostly a right key and PSN, so that they get far. */
static void scrambled(void)
{
	struct packet p;

	srand(1);
	for (int round = 0; round < 3000; round++) {
		reconnect();
		for (int psn = 0; psn < 3; psn++) {
			uint32_t carried = (uint32_t[]){ 0, 8, 12, 1024, 1008 }[rand() % 5];
			uint32_t claimed = rand() % 2 ? carried : (uint32_t)rand() >> rand() % 31;

			p = rdma(rand() % 32, psn, rand() % 2 * PAGE + (rand() % 300 - 150) * 8, claimed, carried);
			if (rand() % 4 == 0)
				p.bytes[rand() % 32] = rand();
			emit(peer, sealed(p, 2));
		}
		readable(peer, 1);
		while (recv(peer, p.bytes, sizeof p.bytes, MSG_DONTWAIT) > 0)
			;
	}
	MUST(counter("refused") > 0);
}

int main(int argc, char **argv)
{
	MUST(argc == 2);
	open_device();
	e = end_new(IBV_QPT_RC);
	target = region(e.buf + PAGE, PAGE, ALL);
	peer = socket_on(2);
	gid.raw[15] = 2;
	reconnect();
	(!strcmp(argv[1], "dropped") ? dropped : !strcmp(argv[1], "refused") ? refused :
	 !strcmp(argv[1], "unmapped") ? unmapped : !strcmp(argv[1], "congested") ? congested : scrambled)();
	is_zero(e.buf, PAGE);
	is_zero(e.buf + 2 * PAGE, PAGE);
}
