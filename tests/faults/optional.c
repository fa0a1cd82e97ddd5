/* A test that arms a fault where it can. It is valid C and C++. */
#include <stdio.h>

#include "softverbs.h"

int main(void)
{
	int id = softverbs_fault_arm("port=down");

	if (id < 0)
		return puts(errno == ENOSYS ? "skipped" : "refused") < 0;
	printf("fired %d\n", softverbs_fault_fired(id));
	return softverbs_fault_clear(id);
}
