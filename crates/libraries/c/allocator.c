/* What allocator.rs needs of the hooks. Only C can ask for a weak symbol, which needs no look-up. */
#include <stdbool.h>
#include <stddef.h>

extern void *softverbs_hooks_own_block_to_free(void *) __attribute__((weak));
extern size_t __sanitizer_get_allocated_size(const volatile void *) __attribute__((weak));

/* A sanitizer's allocator calls no hook, and its leak check must see the pointers that we keep. */
bool softverbs_internal_avoids_malloc(void)
{
	return softverbs_hooks_own_block_to_free && !__sanitizer_get_allocated_size;
}

void *softverbs_internal_block_to_free(void *block)
{
	return softverbs_hooks_own_block_to_free(block);
}
