/* Detects any access to memory that no request may reach any more. */
#include "worker.h"

static struct quarantined {
	void *start;
	size_t size;
} quarantine[16];

void *fresh(size_t size)
{
	void *start = pages(size);
	madvise(start, size, MADV_NOHUGEPAGE);
	return start;
}

/* Drops the pages, so that any later access, even a read, shows as a page that is back. The library must
 * not hear of it, or a region would keep the old pages and hide the access. */
void empty(void *start, size_t size)
{
	OK(syscall(SYS_madvise, start, size, MADV_DONTNEED));
}

void check_empty(void *start, size_t size)
{
	static unsigned char is_present[sizeof(struct private) / 4096 + 1];
	size_t page = getpagesize();

	OK(mincore(start, size, is_present));
	for (size_t at = 0; at * page < size; at++)
		if (is_present[at] & 1)
			fail("byte %zu of %zu was touched, though no request may reach it", at * page, size);
}

/* Keeps memory that has been emptied mapped for a while. Checks and unmaps the oldest such memory. */
void put_in_quarantine(void *start, size_t size)
{
	static unsigned next;
	struct quarantined *quarantined = &quarantine[next++ % COUNT(quarantine)];

	if (quarantined->start) {
		check_empty(quarantined->start, quarantined->size);
		OK(munmap(quarantined->start, quarantined->size));
	}
	*quarantined = (struct quarantined){ start, size };
}

/* Checks and unmaps all that is still in quarantine. */
void clear_quarantine(void)
{
	for (int i = 0; i < COUNT(quarantine); i++)
		put_in_quarantine(NULL, 0);
}
