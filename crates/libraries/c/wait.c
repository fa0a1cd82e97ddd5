/* The calls that sleep until an event comes.
 *
 * Programs cancel threads that wait in them, and that unwinding must not meet a Rust frame. So the
 * wait is here, between two short calls into Rust (see events.rs). It is one `recv`, which obeys the
 * program's O_NONBLOCK and SA_RESTART as a `read` of the kernel's event file does. */
#include <stdint.h>
#include <sys/socket.h>

int softverbs_internal_channel_fd(void *channel, void **cq, void **cq_context);
void softverbs_internal_wait_failed(void);
int softverbs_internal_take_cq_event(void *channel, uint32_t token, void **cq, void **cq_context);
int softverbs_internal_async_fd(void *context, void *event);
int softverbs_internal_take_async_event(void *context, void *event);

/* Receives one token. An `fd` of -1 is a failure whose errno is already set. */
static int receive(int fd, uint32_t *token)
{
	return fd < 0 || recv(fd, token, sizeof *token, 0) < 0 ? -1 : 0;
}

int ibv_get_cq_event(void *channel, void **cq, void **cq_context)
{
	int fd = softverbs_internal_channel_fd(channel, cq, cq_context), taken = 0;
	for (uint32_t token = 0; !taken;)
		taken = receive(fd, &token) ?: softverbs_internal_take_cq_event(channel, token, cq, cq_context);
	if (taken < 0)
		softverbs_internal_wait_failed();
	return taken < 0 ? -1 : 0;
}

int ibv_get_async_event(void *context, void *event)
{
	int fd = softverbs_internal_async_fd(context, event), taken = 0;
	for (uint32_t token = 0; !taken;)
		taken = receive(fd, &token) ?: softverbs_internal_take_async_event(context, event);
	return taken < 0 ? -1 : 0;
}
