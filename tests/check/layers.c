/* A program whose mistake is made 41 calls deep in a library. With -DLIBRARY, this is the library. */
#include <infiniband/verbs.h>

void descend(struct ibv_pd *pd, int depth);

#ifdef LIBRARY

void descend(struct ibv_pd *pd, int depth)
{
	static char buffer[64];

	if (depth)
		descend(pd, depth - 1);
	else
		ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_REMOTE_WRITE);
}

#else

/* The symbol of Pool::grow(int) in C++. */
void grow(struct ibv_pd *pd) __asm__("_ZN4Pool4growEi");

void grow(struct ibv_pd *pd)
{
	descend(pd, 40);
}

int main(void)
{
	grow(ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0])));
	return 0;
}

#endif
