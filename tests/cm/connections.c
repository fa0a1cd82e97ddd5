/* Connections that succeed, and how they end. */
#include "rig.h"

#include <arpa/inet.h>

CASE(both_ends_learn_each_others_address_and_can_send)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, "0.0.0.0", 1);
    listener->context = &listener;
    struct pair pair = connect_to(listener, here);
    EQUAL(pair.server->context, &listener);
    TRUE(is_address(rdma_get_local_addr(pair.server), here));
    TRUE(is_address(rdma_get_peer_addr(pair.server), here));
    EQUAL(ntohs(rdma_get_src_port(pair.server)), PORT);
    EQUAL(ntohs(rdma_get_dst_port(pair.client)), PORT);
    TRUE(rdma_get_src_port(pair.client));
    EQUAL(rdma_get_dst_port(pair.server), rdma_get_src_port(pair.client));
    EQUAL(pair.server->route.num_paths, 1);
    check_send(pair.client, pair.server);
    check_send(pair.server, pair.client);

    int count;
    struct ibv_context **devices = rdma_get_devices(&count);
    EQUAL(count, 1);
    EQUAL(devices[0], pair.client->verbs);
    EQUAL(devices[1], NULL);
    rdma_free_devices(devices);
}

CASE(private_data_depths_and_retries_are_negotiated)
{
    char asked[57], answered[197];
    memset(asked, 'q', sizeof asked);
    memset(answered, 'a', sizeof answered);
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1);
    struct rdma_cm_id *client = route_to(RDMA_PS_TCP, here);
    add_qp(client);
    struct rdma_conn_param ask = {asked, 57, .responder_resources = 3, .initiator_depth = 2,
                                  .flow_control = 1, .retry_count = 9, .rnr_retry_count = 4};
    FAILS(rdma_connect(client, &ask), EINVAL);
    ask.private_data_len = 56;
    OK(rdma_connect(client, &ask));

    struct seen request = EXPECT(listener->channel, CONNECT_REQUEST, 0);
    EQUAL(request.listener, listener);
    EQUAL(request.conn.private_data_len, 56);
    OK(memcmp(request.data, asked, 56));
    EQUAL(request.conn.responder_resources, 2);
    EQUAL(request.conn.initiator_depth, 3);
    EQUAL(request.conn.retry_count, 7);
    EQUAL(request.conn.qp_num, client->qp->qp_num);
    add_qp(request.id);
    OK(rdma_accept(request.id, &(struct rdma_conn_param){answered, 196, .responder_resources = 1,
                                                         .initiator_depth = 2,
                                                         .rnr_retry_count = 3}));

    struct seen reply = EXPECT(client->channel, ESTABLISHED, 0);
    EQUAL(reply.conn.private_data_len, 196);
    OK(memcmp(reply.data, answered, 196));
    EQUAL(reply.conn.qp_num, request.id->qp->qp_num);
    struct ibv_qp_attr active = query(client->qp), passive = query(request.id->qp);
    EQUAL(active.max_rd_atomic, 1);
    EQUAL(active.max_dest_rd_atomic, 2);
    EQUAL(active.rnr_retry, 3);
    EQUAL(passive.max_rd_atomic, 2);
    EQUAL(passive.max_dest_rd_atomic, 1);
    EQUAL(passive.rnr_retry, 4);
    EQUAL(passive.retry_cnt, 7);
    EQUAL(passive.timeout, 19);
}

CASE(options_reach_the_queue_pairs)
{
    uint8_t service = 0x68, timeout = 17;
    int wide = 1;
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1), *client = new_id(RDMA_PS_TCP);
    FAILS(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &wide, sizeof wide), EINVAL);
    FAILS(rdma_set_option(client, RDMA_OPTION_ID, 99, &wide, sizeof wide), ENOSYS);
    OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &service, 1));
    OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
    OK(rdma_resolve_addr(client, NULL, address(here, PORT), TIMEOUT_MS));
    EXPECT(client->channel, ADDR_RESOLVED, 0);
    OK(rdma_resolve_route(client, TIMEOUT_MS));
    EXPECT(client->channel, ROUTE_RESOLVED, 0);
    add_qp(client);
    OK(rdma_connect(client, NULL));
    struct rdma_cm_id *server = answer(listener);
    EXPECT(client->channel, ESTABLISHED, 0);

    struct ibv_qp_attr ends[] = {query(client->qp), query(server->qp)};
    for (int i = 0; i < 2; i++) {
        EQUAL(ends[i].timeout, timeout);
        EQUAL(ends[i].ah_attr.grh.traffic_class, service);
    }
}

CASE(a_disconnection_flushes_and_ends_in_time_wait)
{
    struct pair pair = connect_to(listen_on(RDMA_PS_TCP, here, 1), here);
    struct ibv_wc wc;
    OK(rdma_post_recvv(pair.client, NULL, NULL, 0));
    OK(rdma_disconnect(pair.client));
    EQUAL(rdma_get_recv_comp(pair.client, &wc), 1);
    EQUAL(wc.status, IBV_WC_WR_FLUSH_ERR);

    EXPECT(pair.server->channel, DISCONNECTED, 0);
    EQUAL(query(pair.server->qp).qp_state, IBV_QPS_RTS);
    OK(rdma_disconnect(pair.server));
    EXPECT(pair.client->channel, DISCONNECTED, 0);
    OK(rdma_disconnect(pair.client));
    EXPECT(pair.client->channel, TIMEWAIT_EXIT, 0);
    EXPECT(pair.server->channel, TIMEWAIT_EXIT, 0);
}

CASE(destroying_an_id_disconnects_it)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1);
    struct pair pair = connect_to(listener, here);
    struct rdma_event_channel *channel = listener->channel;
    OK(rdma_destroy_id(listener));
    check_send(pair.client, pair.server);
    rdma_destroy_qp(pair.client);
    OK(rdma_destroy_id(pair.client));
    EQUAL(EXPECT(channel, DISCONNECTED, 0).id, pair.server);
}

static void move(struct rdma_cm_id *id, struct ibv_qp *qp, enum ibv_qp_state state)
{
    struct ibv_qp_attr attr = {.qp_state = state};
    int mask;
    OK(rdma_init_qp_attr(id, &attr, &mask));
    OK(ibv_modify_qp(qp, &attr, mask));
}

/* Makes a QP that the id does not know of. */
static struct ibv_qp *own_qp(struct rdma_cm_id *id)
{
    add_qp(id);
    struct ibv_qp *qp = id->qp;
    id->qp = NULL;
    return qp;
}

CASE(a_program_can_manage_its_own_queue_pairs)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1);
    struct rdma_cm_id *client = route_to(RDMA_PS_TCP, here);
    struct ibv_qp *active = own_qp(client);
    struct ibv_ece options = {.vendor_id = 0x123456, .options = 7}, received;
    OK(rdma_set_local_ece(client, &options));
    OK(rdma_connect(client, &(struct rdma_conn_param){.qp_num = active->qp_num}));

    struct rdma_cm_id *server = EXPECT(listener->channel, CONNECT_REQUEST, 0).id;
    OK(rdma_get_remote_ece(server, &received));
    EQUAL(received.vendor_id, options.vendor_id);
    EQUAL(received.options, options.options);
    struct ibv_qp *passive = own_qp(server);
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        move(server, passive, state);
    OK(rdma_accept(server, &(struct rdma_conn_param){.qp_num = passive->qp_num}));

    EQUAL(EXPECT(client->channel, CONNECT_RESPONSE, 0).conn.qp_num, passive->qp_num);
    EQUAL(query(active).qp_state, IBV_QPS_INIT);
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        move(client, active, state);
    OK(rdma_establish(client));
    EXPECT(server->channel, ESTABLISHED, 0);
    client->qp = active;
    server->qp = passive;
    check_send(client, server);
}

CASE(a_notification_stands_in_for_the_confirmation)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1);
    dial(RDMA_PS_TCP, here);
    struct rdma_cm_id *server = answer(listener);
    OK(rdma_notify(server, IBV_EVENT_COMM_EST));
    EXPECT(server->channel, ESTABLISHED, 0);
    FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);
}

CASE(an_id_receives_through_its_shared_queue)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1), *client = dial(RDMA_PS_TCP, here);
    struct rdma_cm_id *server = EXPECT(listener->channel, CONNECT_REQUEST, 0).id;
    OK(rdma_create_srq(server, NULL, &(struct ibv_srq_init_attr){.attr = {4, 1}}));
    add_qp(server);
    EQUAL(server->qp->srq, server->srq);
    OK(rdma_accept(server, NULL));
    EQUAL(EXPECT(client->channel, ESTABLISHED, 0).conn.srq, 1);
    check_send(client, server);
    rdma_destroy_qp(server);
    rdma_destroy_srq(server);
    EQUAL(server->srq, NULL);
    EQUAL(server->recv_cq, NULL);
}

static int open_descriptors(void)
{
    int count = 0;
    for (int fd = 0, limit = sysconf(_SC_OPEN_MAX); fd < limit && fd < 1 << 16; fd++)
        count += lseek(fd, 0, SEEK_CUR) != -1 || errno != EBADF;
    return count;
}

static void connect_and_close(struct rdma_cm_id *listener)
{
    struct pair pair = connect_to(listener, here);
    struct rdma_event_channel *channel = pair.client->channel;
    rdma_destroy_ep(pair.server);
    rdma_destroy_ep(pair.client);
    rdma_destroy_event_channel(channel);
}

CASE(closed_connections_leave_no_descriptors)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1);
    connect_and_close(listener);
    int before = open_descriptors();
    for (int i = 0; i < 200; i++)
        connect_and_close(listener);
    EQUAL(open_descriptors(), before);
}

CASE(a_thousand_connections_share_two_channels)
{
    enum { COUNT = 1000 };
    static struct rdma_cm_id *clients[COUNT];
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, COUNT);
    struct rdma_event_channel *channel = rdma_create_event_channel();
    for (int i = 0; i < COUNT; i++) {
        OK(rdma_create_id(channel, &clients[i], NULL, RDMA_PS_TCP));
        OK(rdma_resolve_addr(clients[i], NULL, address(here, PORT), TIMEOUT_MS));
        EXPECT(channel, ADDR_RESOLVED, 0);
        OK(rdma_resolve_route(clients[i], TIMEOUT_MS));
        EXPECT(channel, ROUTE_RESOLVED, 0);
    }
    for (int i = 0; i < COUNT; i++)
        OK(rdma_connect(clients[i], &(struct rdma_conn_param){.qp_num = 100 + i}));
    for (int i = 0; i < COUNT; i++) {
        struct seen request = EXPECT(listener->channel, CONNECT_REQUEST, 0);
        OK(rdma_accept(request.id, &(struct rdma_conn_param){.qp_num = request.conn.qp_num + COUNT}));
    }
    for (int i = 0; i < COUNT; i++) {
        struct seen response = EXPECT(channel, CONNECT_RESPONSE, 0);
        EQUAL(response.id, clients[response.conn.qp_num - COUNT - 100]);
        OK(rdma_establish(response.id));
    }
    for (int i = 0; i < COUNT; i++)
        EXPECT(listener->channel, ESTABLISHED, 0);
    EQUAL(is_readable(listener->channel->fd, 0), false);
}
