/* Faults on demand, for a test that runs under softverbs. `softverbs header` prints this file.
 *
 * There is nothing to link with (but -ldl, before glibc 2.34). Each function is looked up when it is
 * called, so the same binary runs on real hardware, where each fails with ENOSYS.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef SOFTVERBS_H
#define SOFTVERBS_H

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

/* In place of an id: every fault of this process, those of --fault too. */
#define SOFTVERBS_ALL_FAULTS 0

/* For the functions below. */
static inline int softverbs_look_up_(const char *name, void *function)
{
	/* This is RTLD_DEFAULT, which <dlfcn.h> may hide. */
	void *found = dlsym(NULL, name);

	memcpy(function, &found, sizeof found);
	if (!found)
		errno = ENOSYS;
	return found != NULL;
}

/* Arms the fault that `spec` describes, such as "call=ibv_reg_mr,errno=ENOMEM,nth=3". Its counts and
 * its clock start now. Returns its id, which is above 0, or -1 with errno set: EINVAL if the spec
 * is refused, and then stderr has the cause. */
static inline int softverbs_fault_arm(const char *spec)
{
	int (*arm)(const char *);

	return softverbs_look_up_("softverbs_fault_arm", &arm) ? arm(spec) : -1;
}

/* Returns how often a fault has fired, up to INT_MAX, also after it was cleared. Returns -1 with
 * errno set to ENOENT if no fault has had this id. */
static inline int softverbs_fault_fired(int id)
{
	int (*fired)(int);

	return softverbs_look_up_("softverbs_fault_fired", &fired) ? fired(id) : -1;
}

/* Disarms a fault. A port that it holds down comes up. Returns 0, or -1 as above. */
static inline int softverbs_fault_clear(int id)
{
	int (*clear)(int);

	return softverbs_look_up_("softverbs_fault_clear", &clear) ? clear(id) : -1;
}

#endif
