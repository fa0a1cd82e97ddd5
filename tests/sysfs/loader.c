/* Counts the calls of `dlerror` before `main`. It allocates, which corrupts the heap of a program
 * whose wrapper of `realloc` calls `dlsym` on first use. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

static int calls;
static char *(*next)(void);

char *dlerror(void)
{
	calls++;
	return next();
}

static void prepare(void)
{
	next = dlsym(RTLD_NEXT, "dlerror");
}

/* Before any library's constructor. A later look-up would clear the error. */
__attribute__((section(".preinit_array"), used)) static void (*const first)(void) = prepare;

int main(void)
{
	printf("%d calls, %s\n", calls, next() ?: "no error");
}
