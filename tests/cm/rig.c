#include "rig.h"

#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

const char *here;

static struct {
    const char *file, *name;
    void (*run)(void);
} cases[128];
static int case_count;
static int to_parent;

void add_case(const char *file, const char *name, void (*run)(void))
{
    cases[case_count].file = file;
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

int main(int argc, char **argv)
{
    bool lists = argc == 2 && !strcmp(argv[1], "--list");
    for (int i = 0; i < case_count; i++) {
        if (lists) {
            printf("%s %s\n", cases[i].file, cases[i].name);
        } else if (argc == 3 && !strcmp(argv[2], cases[i].name)) {
            here = argv[1];
            cases[i].run();
            return 0;
        }
    }
    if (!lists)
        fputs("usage: cm ADDRESS CASE | cm --list\n", stderr);
    return lists ? 0 : 2;
}

void check_equal(const char *file, int line, const char *what, long got, long want)
{
    if (got != want) {
        fprintf(stderr, "%s:%d: %s gave %ld, not %ld (errno: %m)\n", file, line, what, got, want);
        _exit(1);
    }
}

bool is_readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

struct seen expect(const char *file, int line, struct rdma_event_channel *channel,
                   enum rdma_cm_event_type type, int status)
{
    struct rdma_cm_event *event;
    check_equal(file, line, "waiting for an event", is_readable(channel->fd, TIMEOUT_MS), true);
    check_equal(file, line, "rdma_get_cm_event", rdma_get_cm_event(channel, &event), 0);
    check_equal(file, line, rdma_event_str(event->event), event->event, type);
    if (status != ANY_STATUS)
        check_equal(file, line, "the status", event->status, status);
    struct seen seen = {event->id, event->listen_id, event->param.conn, event->param.ud};
    if (seen.conn.private_data_len)
        memcpy(seen.data, seen.conn.private_data, seen.conn.private_data_len);
    OK(rdma_ack_cm_event(event));
    return seen;
}

struct sockaddr *address(const char *text, int port)
{
    struct sockaddr_storage *storage = calloc(1, sizeof *storage);
    struct sockaddr_in *v4 = (void *)storage;
    struct sockaddr_in6 *v6 = (void *)storage;
    if (inet_pton(AF_INET, text, &v4->sin_addr) == 1) {
        v4->sin_family = AF_INET;
        v4->sin_port = htons(port);
    } else {
        EQUAL(inet_pton(AF_INET6, text, &v6->sin6_addr), 1);
        v6->sin6_family = AF_INET6;
        v6->sin6_port = htons(port);
    }
    return (struct sockaddr *)storage;
}

bool is_address(struct sockaddr *got, const char *text)
{
    char printed[INET6_ADDRSTRLEN];
    void *ip = got->sa_family == AF_INET ? (void *)&((struct sockaddr_in *)got)->sin_addr
                                         : (void *)&((struct sockaddr_in6 *)got)->sin6_addr;
    return inet_ntop(got->sa_family, ip, printed, sizeof printed) && !strcmp(printed, text);
}

struct rdma_cm_id *new_id(enum rdma_port_space space)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *id;
    TRUE(channel);
    OK(rdma_create_id(channel, &id, NULL, space));
    return id;
}

struct rdma_cm_id *listen_on(enum rdma_port_space space, const char *text, int backlog)
{
    struct rdma_cm_id *id = new_id(space);
    OK(rdma_bind_addr(id, address(text, PORT)));
    OK(rdma_listen(id, backlog));
    return id;
}

struct rdma_cm_id *route_to(enum rdma_port_space space, const char *text)
{
    struct rdma_cm_id *id = new_id(space);
    OK(rdma_resolve_addr(id, NULL, address(text, PORT), TIMEOUT_MS));
    EXPECT(id->channel, ADDR_RESOLVED, 0);
    OK(rdma_resolve_route(id, TIMEOUT_MS));
    EXPECT(id->channel, ROUTE_RESOLVED, 0);
    return id;
}

struct rdma_cm_id *dial(enum rdma_port_space space, const char *text)
{
    struct rdma_cm_id *id = route_to(space, text);
    add_qp(id);
    OK(rdma_connect(id, NULL));
    return id;
}

void add_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr attr = {.cap = {4, 4, 1, 1}, .qp_type = id->qp_type, .sq_sig_all = 1};
    OK(rdma_create_qp(id, NULL, &attr));
}

struct ibv_qp_attr query(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_TIMEOUT, &init));
    return attr;
}

struct rdma_cm_id *answer(struct rdma_cm_id *listener)
{
    struct rdma_cm_id *id = EXPECT(listener->channel, CONNECT_REQUEST, 0).id;
    add_qp(id);
    OK(rdma_accept(id, NULL));
    return id;
}

struct pair connect_to(struct rdma_cm_id *listener, const char *text)
{
    struct pair pair = {dial(RDMA_PS_TCP, text)};
    pair.server = answer(listener);
    EXPECT(pair.client->channel, ESTABLISHED, 0);
    EQUAL(EXPECT(listener->channel, ESTABLISHED, 0).id, pair.server);
    return pair;
}

void check_send(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
    char sent[] = "a message of 24 letters", got[64] = "";
    struct ibv_mr *source = rdma_reg_msgs(from, sent, sizeof sent);
    struct ibv_mr *target = rdma_reg_msgs(to, got, sizeof got);
    struct ibv_wc wc;
    OK(rdma_post_recv(to, got, got, sizeof got, target));
    OK(rdma_post_send(from, NULL, sent, sizeof sent, source, IBV_SEND_SIGNALED));
    EQUAL(rdma_get_send_comp(from, &wc), 1);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    EQUAL(rdma_get_recv_comp(to, &wc), 1);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    EQUAL(wc.wr_id, got);
    EQUAL(wc.byte_len, sizeof sent);
    OK(strcmp(got, sent));
    OK(rdma_dereg_mr(source));
    OK(rdma_dereg_mr(target));
}

struct child spawn(void (*body)(void))
{
    int ends[2];
    OK(pipe(ends));
    pid_t pid = fork();
    TRUE(pid >= 0);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        to_parent = ends[1];
        body();
        exit(0);
    }
    close(ends[1]);
    return (struct child){pid, ends[0]};
}

void tell_parent(void)
{
    EQUAL(write(to_parent, "", 1), 1);
}

void await_child(struct child child)
{
    char byte;
    EQUAL(read(child.from, &byte, 1), 1);
}

void kill_child(struct child child)
{
    int status;
    OK(kill(child.pid, SIGKILL));
    EQUAL(waitpid(child.pid, &status, 0), child.pid);
    EQUAL(WTERMSIG(status), SIGKILL);
}

void join_child(struct child child)
{
    int status;
    EQUAL(waitpid(child.pid, &status, 0), child.pid);
    EQUAL(status, 0);
}
