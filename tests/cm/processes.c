/* Synchronous endpoints in two processes, and peers that die. */
#include "rig.h"

#include <netdb.h>
#include <signal.h>
#include <sys/wait.h>

enum { LENGTH = 100003 };

struct offer {
    void *address;
    uint32_t rkey;
};

static struct rdma_cm_id *endpoint(int flags)
{
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *info;
    struct ibv_qp_init_attr attr = {.cap = {2, 2, 1, 1, sizeof(struct offer)}, .sq_sig_all = 1};
    struct rdma_cm_id *id;
    OK(rdma_getaddrinfo(here, "7471", &hints, &info));
    EQUAL(info->ai_qp_type, IBV_QPT_RC);
    TRUE(is_address(flags & RAI_PASSIVE ? info->ai_src_addr : info->ai_dst_addr, here));
    OK(rdma_create_ep(&id, info, NULL, &attr));
    rdma_freeaddrinfo(info);
    return id;
}

static char *pattern(int seed)
{
    char *bytes = malloc(LENGTH);
    for (int i = 0; i < LENGTH; i++)
        bytes[i] = i % 251 + seed;
    return bytes;
}

static struct ibv_wc completed(int (*get)(struct rdma_cm_id *, struct ibv_wc *),
                               struct rdma_cm_id *id)
{
    struct ibv_wc wc;
    EQUAL(get(id, &wc), 1);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    return wc;
}

/* Offers one pattern for reading, and expects to be sent another. */
static void serve(void)
{
    struct rdma_cm_id *listener = endpoint(RAI_PASSIVE), *id;
    OK(rdma_listen(listener, 1));
    tell_parent();
    OK(rdma_get_request(listener, &id));
    char *offered = pattern(1), *received = calloc(2, LENGTH);
    struct offer offer = {offered, rdma_reg_read(id, offered, LENGTH)->rkey};
    OK(rdma_post_recv(id, NULL, received, 2 * LENGTH, rdma_reg_msgs(id, received, 2 * LENGTH)));
    OK(rdma_accept(id, NULL));
    OK(rdma_post_send(id, NULL, &offer, sizeof offer, NULL, IBV_SEND_INLINE));
    completed(rdma_get_send_comp, id);

    EQUAL(completed(rdma_get_recv_comp, id).byte_len, LENGTH);
    OK(memcmp(received, pattern(2), LENGTH));
    EQUAL(received[LENGTH], 0);
    OK(rdma_disconnect(id));
    rdma_destroy_ep(id);
    rdma_destroy_ep(listener);
}

CASE(endpoints_send_and_read_the_right_bytes)
{
    struct child server = spawn(serve);
    await_child(server);
    struct rdma_cm_id *id = endpoint(0);
    struct offer offer;
    char *fetched = calloc(1, LENGTH), *sent = pattern(2);
    OK(rdma_post_recv(id, NULL, &offer, sizeof offer, rdma_reg_msgs(id, &offer, sizeof offer)));
    OK(rdma_connect(id, NULL));
    EQUAL(completed(rdma_get_recv_comp, id).byte_len, sizeof offer);

    OK(rdma_post_read(id, NULL, fetched, LENGTH, rdma_reg_msgs(id, fetched, LENGTH), 0,
                      (uintptr_t)offer.address, offer.rkey));
    EQUAL(completed(rdma_get_send_comp, id).opcode, IBV_WC_RDMA_READ);
    OK(memcmp(fetched, pattern(1), LENGTH));
    OK(rdma_post_send(id, NULL, sent, LENGTH, rdma_reg_msgs(id, sent, LENGTH), 0));
    completed(rdma_get_send_comp, id);
    OK(rdma_disconnect(id));
    join_child(server);
}

static struct rdma_cm_id *xrc_endpoint(int flags, enum ibv_qp_type type, uint32_t sends)
{
    struct rdma_addrinfo hints = {flags, .ai_qp_type = type, .ai_port_space = RDMA_PS_IB}, *info;
    struct rdma_cm_id *id;
    OK(rdma_getaddrinfo(here, "7471", &hints, &info));
    OK(rdma_create_ep(&id, info, NULL, &(struct ibv_qp_init_attr){.cap = {sends, 0, sends, 0, 16}}));
    return id;
}

static void serve_xrc(void)
{
    struct rdma_cm_id *listener = xrc_endpoint(RAI_PASSIVE, IBV_QPT_XRC_RECV, 0), *id;
    char got[16] = "";
    uint32_t number;
    OK(rdma_listen(listener, 1));
    tell_parent();
    OK(rdma_get_request(listener, &id));
    OK(rdma_create_srq(id, NULL, &(struct ibv_srq_init_attr){.attr = {1, 1}}));
    OK(ibv_get_srq_num(id->srq, &number));
    OK(rdma_post_recv(id, NULL, got, sizeof got, rdma_reg_msgs(id, got, sizeof got)));
    OK(rdma_accept(id, &(struct rdma_conn_param){&number, sizeof number}));
    EQUAL(completed(rdma_get_recv_comp, id).byte_len, 4);
    OK(strcmp(got, "xrc"));
    OK(rdma_disconnect(id));
    rdma_destroy_ep(id);
}

/* Soft-RoCE fails this one: it has no XRC. */
CASE(an_xrc_endpoint_reaches_the_servers_shared_queue)
{
    struct child server = spawn(serve_xrc);
    await_child(server);
    struct rdma_cm_id *id = xrc_endpoint(0, IBV_QPT_XRC_SEND, 1);
    OK(rdma_connect(id, NULL));
    struct ibv_send_wr *bad, request = {
        .sg_list = &(struct ibv_sge){(uintptr_t)"xrc", 4},
        .num_sge = 1,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED,
    };
    memcpy(&request.qp_type.xrc.remote_srqn, id->event->param.conn.private_data, sizeof(uint32_t));
    OK(ibv_post_send(id->qp, &request, &bad));
    completed(rdma_get_send_comp, id);
    OK(rdma_disconnect(id));
    join_child(server);
}

CASE(a_synchronous_connection_is_refused)
{
    struct rdma_cm_id *id = endpoint(0);
    FAILS(rdma_connect(id, NULL), ECONNREFUSED);
    EQUAL(id->event->status, NO_LISTENER);
    rdma_destroy_ep(id);

    struct rdma_addrinfo hints = {.ai_flags = RAI_NUMERICHOST}, *info;
    EQUAL(rdma_getaddrinfo("not a number", "1", &hints, &info), EAI_NONAME);
    FAILS(rdma_getaddrinfo(NULL, NULL, NULL, &info), EINVAL);
}

/* Accepts one request, and leaves the next unanswered. */
static void accept_one(void)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 2);
    tell_parent();
    answer(listener);
    EXPECT(listener->channel, ESTABLISHED, 0);
    tell_parent();
    EXPECT(listener->channel, CONNECT_REQUEST, 0);
    tell_parent();
    pause();
}

CASE(a_servers_death_disconnects_and_rejects)
{
    struct child server = spawn(accept_one);
    await_child(server);
    struct rdma_cm_id *connected = dial(RDMA_PS_TCP, here);
    EXPECT(connected->channel, ESTABLISHED, 0);
    await_child(server);
    struct rdma_cm_id *waiting = dial(RDMA_PS_TCP, here);
    await_child(server);

    kill_child(server);
    EXPECT(connected->channel, DISCONNECTED, 0);
    /* On the wire only the request's retry learns of the death, and finds no listener. */
    const char *link = getenv("SOFTVERBS_LINK");
    EXPECT(waiting->channel, REJECTED, link && !strcmp(link, "udp") ? NO_LISTENER : REFUSED);
    OK(rdma_disconnect(connected));
    EXPECT(dial(RDMA_PS_TCP, here)->channel, REJECTED, NO_LISTENER);
}

static void connect_and_stay(void)
{
    EXPECT(dial(RDMA_PS_TCP, here)->channel, ESTABLISHED, 0);
    pause();
}

/* The children are forked from a process that already uses the connection manager. */
CASE(a_server_outlives_its_forked_clients)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, "0.0.0.0", 1);
    for (int i = 0; i < 3; i++) {
        struct child client = spawn(connect_and_stay);
        struct rdma_cm_id *id = answer(listener);
        EXPECT(listener->channel, ESTABLISHED, 0);
        kill_child(client);
        EQUAL(EXPECT(listener->channel, DISCONNECTED, 0).id, id);
        rdma_destroy_ep(id);
    }
}

CASE(a_stopped_server_answers_when_it_continues)
{
    struct child server = spawn(accept_one);
    await_child(server);
    OK(kill(server.pid, SIGSTOP));
    EQUAL(waitpid(server.pid, NULL, WUNTRACED), server.pid);
    struct rdma_cm_id *client = dial(RDMA_PS_TCP, here);
    OK(kill(server.pid, SIGCONT));
    EXPECT(client->channel, ESTABLISHED, 0);
    kill_child(server);
}

static struct rdma_cm_id *inherited;

static void clean_up_and_stay(void)
{
    struct rdma_event_channel *channel = inherited->channel;
    FAILS(rdma_listen(inherited, 1), EACCES);
    OK(rdma_destroy_id(inherited));
    rdma_destroy_event_channel(channel);
    tell_parent();
    pause();
}

/* Linux fails this one: there the child's rdma_destroy_id gives EACCES. */
CASE(a_forked_child_neither_harms_nor_keeps_its_parents_port)
{
    inherited = listen_on(RDMA_PS_TCP, here, 1);
    struct child child = spawn(clean_up_and_stay);
    await_child(child);
    connect_to(inherited, here);
    OK(rdma_destroy_id(inherited));
    connect_to(listen_on(RDMA_PS_TCP, here, 1), here);
    kill_child(child);
}
