/* What the connection manager's cases share. They use only the public API, so the same program
 * also runs on a kernel device: cm ADDRESS CASE, or cm --list. */
#pragma once

#include <errno.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_case(__FILE__, #name, name); } \
    static void name(void)

#define EQUAL(got, want) check_equal(__FILE__, __LINE__, #got, (long)(got), (long)(want))
#define TRUE(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)
#define FAILS(call, error) check_equal(__FILE__, __LINE__, #call, (call) == -1 ? errno : 0, error)

/* Takes the channel's next event, which must be of this type and status, and acknowledges it. */
#define EXPECT(channel, type, status)                                                              \
    expect(__FILE__, __LINE__, channel, RDMA_CM_EVENT_##type, status)

enum { PORT = 7471, TIMEOUT_MS = 60000 };

/* Reasons for a rejection, and statuses of a datagram service look-up. */
enum { NO_LISTENER = 8, REFUSED = 28, LOOKUP_NO_LISTENER = 1, LOOKUP_REFUSED = 2 };
enum { ANY_STATUS = 1 << 16 };

/* A copy of an event that outlives its acknowledgement. */
struct seen {
    struct rdma_cm_id *id, *listener;
    struct rdma_conn_param conn;
    struct rdma_ud_param ud;
    char data[256];
};

struct pair {
    struct rdma_cm_id *client, *server;
};

/* The IPv4 address of the device. */
extern const char *here;

void add_case(const char *file, const char *name, void (*run)(void));
void check_equal(const char *file, int line, const char *what, long got, long want);
struct seen expect(const char *file, int line, struct rdma_event_channel *channel,
                   enum rdma_cm_event_type type, int status);
bool is_readable(int fd, int timeout_ms);

struct sockaddr *address(const char *text, int port);
bool is_address(struct sockaddr *got, const char *text);

/* A new id, on a channel of its own. */
struct rdma_cm_id *new_id(enum rdma_port_space space);
struct rdma_cm_id *listen_on(enum rdma_port_space space, const char *text, int backlog);
/* An id with a resolved route to PORT at this address. */
struct rdma_cm_id *route_to(enum rdma_port_space space, const char *text);
/* The same with a QP, after rdma_connect. */
struct rdma_cm_id *dial(enum rdma_port_space space, const char *text);
void add_qp(struct rdma_cm_id *id);
struct ibv_qp_attr query(struct ibv_qp *qp);
/* Takes the listener's next request and accepts it. */
struct rdma_cm_id *answer(struct rdma_cm_id *listener);
struct pair connect_to(struct rdma_cm_id *listener, const char *text);
/* Sends a message, and checks what arrives. */
void check_send(struct rdma_cm_id *from, struct rdma_cm_id *to);

/* A forked child. It runs `body`, and dies with us. */
struct child {
    pid_t pid;
    int from;
};
struct child spawn(void (*body)(void));
/* The child says that it has got somewhere, and the parent waits for that. */
void tell_parent(void);
void await_child(struct child child);
void kill_child(struct child child);
void join_child(struct child child);
