/* Prints by how many bytes the heap grows over many messages, once it has been through as many. */
#include "../conformance/samples/rig.h"
#include <malloc.h>

int main(void)
{
	open_device();
	struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);
	join(&a, &b);
	long used[2];
	for (int half = 0; half < 2; half++) {
		for (int i = 0; i < 6000; i++) {
			/* Every round repeats a warning too. */
			MUST(!post_recv(&b, part(b.mr, 0, 64)) && !post_rdma(&b, IBV_WR_RDMA_READ, part(b.mr, 0, 8), a.buf, a.mr->rkey));
			MUST(!post_send(&a, part(a.mr, i, 64), i % 16 ? 0 : IBV_SEND_SIGNALED));
			succeeds(b.cq), succeeds(b.cq);
			if (i % 16 == 0)
				succeeds(a.cq);
		}
		struct mallinfo2 heap = mallinfo2();
		used[half] = heap.uordblks + heap.hblkhd;
	}
	printf("%ld\n", used[1] - used[0]);
}
