/* Connections that fail. */
#include "rig.h"

CASE(nobody_listens)
{
    struct rdma_cm_id *bound = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(bound, address(here, PORT)));
    listen_on(RDMA_PS_UDP, here, 1);
    struct rdma_cm_id *client = dial(RDMA_PS_TCP, here);
    EXPECT(client->channel, REJECTED, NO_LISTENER);
    EQUAL(query(client->qp).qp_state, IBV_QPS_ERR);
    FAILS(rdma_connect(client, NULL), EINVAL);
}

static void bind_for_ever(void)
{
    OK(rdma_bind_addr(new_id(RDMA_PS_TCP), address(here, PORT)));
    tell_parent();
    pause();
}

CASE(another_process_has_bound_the_port_and_never_listens)
{
    struct child holder = spawn(bind_for_ever);
    await_child(holder);
    EXPECT(dial(RDMA_PS_TCP, here)->channel, REJECTED, NO_LISTENER);
    kill_child(holder);
}

CASE(a_rejection_carries_private_data)
{
    char why[149] = "too busy";
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1), *client = dial(RDMA_PS_TCP, here);
    struct rdma_cm_id *server = EXPECT(listener->channel, CONNECT_REQUEST, 0).id;
    FAILS(rdma_reject(server, why, 149), EINVAL);
    OK(rdma_reject(server, why, 9));
    struct seen rejection = EXPECT(client->channel, REJECTED, REFUSED);
    EQUAL(rejection.conn.private_data_len, 148);
    OK(memcmp(rejection.data, why, 148));
}

CASE(an_accept_that_fails_rejects_the_client)
{
    static char data[197];
    struct rdma_conn_param too_long = {data, sizeof data}, too_deep = {.initiator_depth = 254};
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1), *client = dial(RDMA_PS_TCP, here);
    struct rdma_cm_id *server = EXPECT(listener->channel, CONNECT_REQUEST, 0).id;
    add_qp(server);
    FAILS(rdma_accept(server, &too_long), EINVAL);
    EXPECT(client->channel, REJECTED, REFUSED);
    EQUAL(query(server->qp).qp_state, IBV_QPS_ERR);

    /* What librdmacm itself refuses never reaches the kernel, so the program may try again. */
    client = dial(RDMA_PS_TCP, here);
    server = EXPECT(listener->channel, CONNECT_REQUEST, 0).id;
    add_qp(server);
    FAILS(rdma_accept(server, &too_deep), EINVAL);
    OK(rdma_accept(server, NULL));
    EXPECT(client->channel, ESTABLISHED, 0);

    listener = listen_on(RDMA_PS_UDP, here, 1), client = dial(RDMA_PS_UDP, here);
    FAILS(rdma_accept(EXPECT(listener->channel, CONNECT_REQUEST, 0).id, &too_long), EINVAL);
    EXPECT(client->channel, UNREACHABLE, LOOKUP_REFUSED);
}

CASE(disconnecting_a_listener_does_nothing)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1);
    OK(rdma_disconnect(listener));
    connect_to(listener, here);
    /* A wildcard listener belongs to no device. */
    FAILS(rdma_disconnect(listen_on(RDMA_PS_UDP, "0.0.0.0", 1)), EINVAL);
}

CASE(a_request_that_is_dropped_is_rejected)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1), *first = dial(RDMA_PS_TCP, here);
    OK(rdma_destroy_id(EXPECT(listener->channel, CONNECT_REQUEST, 0).id));
    EXPECT(first->channel, REJECTED, REFUSED);

    struct rdma_event_channel *channel = listener->channel;
    struct rdma_cm_id *second = dial(RDMA_PS_TCP, here);
    TRUE(is_readable(channel->fd, TIMEOUT_MS));
    OK(rdma_destroy_id(listener));
    EXPECT(second->channel, REJECTED, REFUSED);
    EQUAL(is_readable(channel->fd, 0), false);
}

CASE(a_client_that_gives_up_after_the_accept_is_reported)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1), *client = dial(RDMA_PS_TCP, here);
    struct rdma_cm_id *server = answer(listener);
    TRUE(is_readable(client->channel->fd, TIMEOUT_MS));
    rdma_destroy_ep(client);
    EQUAL(EXPECT(listener->channel, REJECTED, REFUSED).id, server);
}

/* Messages are handled in order, so this one's refusal shows that the earlier ones have arrived. */
static void settle(void)
{
    EXPECT(dial(RDMA_PS_UDP, here)->channel, UNREACHABLE, LOOKUP_NO_LISTENER);
}

CASE(a_request_past_the_backlog_waits_its_turn)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1);
    struct rdma_cm_id *first = dial(RDMA_PS_TCP, here);
    TRUE(is_readable(listener->channel->fd, TIMEOUT_MS));
    struct rdma_cm_id *second = dial(RDMA_PS_TCP, here);
    settle();
    EQUAL(is_readable(second->channel->fd, 0), false);
    answer(listener);
    answer(listener);
    EXPECT(first->channel, ESTABLISHED, 0);
    EXPECT(second->channel, ESTABLISHED, 0);
}

CASE(another_hosts_request_past_the_backlog_waits_its_turn)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1);
    struct rdma_cm_id *first = dial(RDMA_PS_TCP, here), *second = new_id(RDMA_PS_TCP);
    TRUE(is_readable(listener->channel->fd, TIMEOUT_MS));
    OK(rdma_resolve_addr(second, address("192.0.2.7", 0), address(here, PORT), TIMEOUT_MS));
    EXPECT(second->channel, ADDR_RESOLVED, 0);
    OK(rdma_resolve_route(second, TIMEOUT_MS));
    EXPECT(second->channel, ROUTE_RESOLVED, 0);
    add_qp(second);
    OK(rdma_connect(second, NULL));
    settle();
    EQUAL(is_readable(second->channel->fd, 0), false);
    answer(listener);
    answer(listener);
    EXPECT(first->channel, ESTABLISHED, 0);
    EXPECT(second->channel, ESTABLISHED, 0);
}

CASE(calls_out_of_order_are_invalid)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *other;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
    int mask;
    FAILS(rdma_create_id(id->channel, &other, NULL, 77), EINVAL);
    FAILS(rdma_disconnect(id), EINVAL);
    FAILS(rdma_init_qp_attr(id, &attr, &mask), EINVAL);
    FAILS(rdma_get_request(id, &other), EINVAL);
    FAILS(rdma_bind_addr(id, &(struct sockaddr){.sa_family = AF_UNIX}), EINVAL);

    OK(rdma_bind_addr(id, address(here, 0)));
    FAILS(rdma_bind_addr(id, address(here, 0)), EINVAL);
    FAILS(rdma_resolve_route(id, TIMEOUT_MS), EINVAL);
    FAILS(rdma_connect(id, &(struct rdma_conn_param){0}), EINVAL);
    FAILS(rdma_accept(id, &(struct rdma_conn_param){0}), EINVAL);
    FAILS(rdma_reject(id, NULL, 0), EINVAL);
    OK(rdma_listen(id, 1));
    FAILS(rdma_listen(id, 1), EINVAL);

    id = route_to(RDMA_PS_TCP, here);
    FAILS(rdma_connect(id, &(struct rdma_conn_param){.initiator_depth = 254}), EINVAL);
    FAILS(rdma_disconnect(id), EINVAL);
}
