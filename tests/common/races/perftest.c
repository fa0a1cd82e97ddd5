/* Preloaded into perftest -R, to remove a race of its own.
 *
 * perftest connects twice, and its server listens for the second connection only after telling the client
 * to go ahead. If the server is preempted there, the client is rightly rejected. With this library the file
 * $LISTENER_FILE exists while the server listens, and the client does not connect until it does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <unistd.h>

#define NEXT(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))

static struct rdma_cm_id *listener;

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	int result = NEXT(rdma_listen)(id, backlog);

	if (!result) {
		listener = id;
		close(creat(getenv("LISTENER_FILE"), 0644));
	}
	return result;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	if (id == listener) {
		listener = NULL;
		unlink(getenv("LISTENER_FILE"));
	}
	return NEXT(rdma_destroy_id)(id);
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	while (access(getenv("LISTENER_FILE"), F_OK))
		usleep(1000);
	return NEXT(rdma_connect)(id, param);
}
