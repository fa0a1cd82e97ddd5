/* Finding the definition that a hook hides: libc's, or that of the next library in LD_PRELOAD. */
#pragma once
#include <dlfcn.h>
#include <stdbool.h>

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_RELAXED)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELAXED)

/* dlsym may itself free or map, so a look-up must not recurse. */
static __thread bool is_looking_up __attribute__((tls_model("initial-exec")));

static void *look_up(void **cache, const char *name)
{
	void *found = LOAD(*cache);
	if (!found && !is_looking_up) {
		is_looking_up = true;
		found = dlsym(RTLD_NEXT, name);
		STORE(*cache, found);
		is_looking_up = false;
	}
	return found;
}

/* The next definition of `name`, or null. Each file caches them in a structure called `next`. */
#define NEXT(name) ((__typeof__(name) *)look_up(&next.name, #name))
