/* Datagrams for two processes of a host whose interface merges what it receives.
 *
 *     merging offload                 makes veth0 behave as a physical interface does
 *     merging receive                 prints its QP number, and waits for all its datagrams
 *     merging send HOST QPN QPN       sends to each in turn; HOST is the last byte of the address */
#include "../conformance/samples/rig.h"

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { COUNT = 12, SLOT = 256 };

static void set_feature(uint32_t command, uint32_t value)
{
	struct ifreq request = { .ifr_name = "veth0", .ifr_data = (void *)&(struct ethtool_value){ command, value } };

	MUST(!ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCETHTOOL, &request));
}

/* A veth merges only what a peer without TSO sends, and only what comes before its timer. */
static void offload(void)
{
	FILE *timer = fopen("/sys/class/net/veth0/gro_flush_timeout", "w");

	MUST(timer && fputs("20000000", timer) >= 0 && !fclose(timer));
	set_feature(ETHTOOL_STSO, 0);
	set_feature(ETHTOOL_SGRO, 1);
}

int main(int argc, char **argv)
{
	MUST(argc >= 2);
	if (!strcmp(argv[1], "offload"))
		return offload(), 0;
	open_device();
	struct end e = end_new(IBV_QPT_UD);
	MUST(!bring_up(&e, 0));
	if (!strcmp(argv[1], "receive")) {
		for (int i = 0; i < COUNT; i++)
			MUST(!post_recv(&e, part(e.mr, i * SLOT, SLOT)));
		printf("%u\n", e.qp->qp_num), fflush(stdout);
		for (int i = 0; i < COUNT; i++)
			succeeds(e.cq);
		return 0;
	}
	MUST(argc == 5);
	gid.raw[15] = atoi(argv[2]);
	for (int i = 0; i < 2 * COUNT; i++)
		MUST(!post_datagram(&e, part(e.mr, 0, 64), atoi(argv[3 + i % 2]), QKEY));
	for (int i = 0; i < 2 * COUNT; i++)
		succeeds(e.cq);
}
