/* Tells shared_object/allocator.rs whether the hooks are loaded. This is in C because stable Rust has no
 * weak symbols, and dlsym would allocate. */
#include <stdbool.h>
#include <stddef.h>

extern void *softverbs_hooks_own_block_to_free(void *) __attribute__((weak));
extern size_t __sanitizer_get_allocated_size(const volatile void *) __attribute__((weak));

/* Under a sanitizer we do use malloc. Its allocator calls no hook, and its leak check must see the
 * pointers in our blocks. */
bool softverbs_internal_avoids_malloc(void)
{
	return softverbs_hooks_own_block_to_free && !__sanitizer_get_allocated_size;
}

void *softverbs_internal_block_to_free(void *block)
{
	return softverbs_hooks_own_block_to_free(block);
}
