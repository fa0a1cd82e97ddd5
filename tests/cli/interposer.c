/* A library of the user's own, for LD_PRELOAD. */
#include <unistd.h>

pid_t getppid(void)
{
	return 424242;
}
