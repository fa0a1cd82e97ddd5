/* Shorthands for arming faults. */
#pragma once
#include "fixture.h"

#include "../../../include/softverbs.h"

#include <stdarg.h>

__attribute__((format(printf, 1, 2))) static inline int arm(const char *format, ...)
{
	char spec[256];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(spec, sizeof spec, format, arguments);
	va_end(arguments);
	int id = softverbs_fault_arm(spec);
	if (id <= 0)
		fail("%s was refused: %s", spec, strerror(errno));
	return id;
}

#define FIRED(id, times) EQUAL(softverbs_fault_fired(id), times)
