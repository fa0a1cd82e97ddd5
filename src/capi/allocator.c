/* Whether the checker's hooks are loaded, for allocator.rs. Only C can ask that with no look-up. */
#include <stdbool.h>

extern void softverbs_hooks_attach(const void *) __attribute__((weak));

bool softverbs_internal_has_hooks(void)
{
	return softverbs_hooks_attach;
}
