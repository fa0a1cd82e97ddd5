/* Connections that an injected fault refuses or breaks. */
#include "../../include/softverbs.h"
#include "rig.h"

static int arm(const char *spec)
{
    int id = softverbs_fault_arm(spec);
    TRUE(id > 0);
    return id;
}

CASE(the_second_request_is_rejected_and_the_third_times_out)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 4);
    arm("cm=reject,reason=8,nth=2");
    arm("cm=timeout,nth=3");
    connect_to(listener, here);
    struct rdma_cm_id *rejected = dial(RDMA_PS_TCP, here);
    EXPECT(rejected->channel, REJECTED, NO_LISTENER);
    EQUAL(query(rejected->qp).qp_state, IBV_QPS_ERR);
    EXPECT(dial(RDMA_PS_TCP, here)->channel, UNREACHABLE, -ETIMEDOUT);
    struct pair pair = connect_to(listener, here);
    check_send(pair.client, pair.server);
}

CASE(a_synchronous_id_and_a_look_up_are_refused_too)
{
    arm("cm=reject");
    EXPECT(dial(RDMA_PS_UDP, here)->channel, UNREACHABLE, LOOKUP_REFUSED);
    struct rdma_cm_id *id = route_to(RDMA_PS_TCP, here);
    OK(rdma_migrate_id(id, NULL));
    add_qp(id);
    FAILS(rdma_connect(id, NULL), ECONNREFUSED);
}

static void is_broken(struct pair pair)
{
    EQUAL(EXPECT(pair.client->channel, DISCONNECTED, 0).id, pair.client);
    EQUAL(EXPECT(pair.server->channel, DISCONNECTED, 0).id, pair.server);
    OK(rdma_disconnect(pair.server));
    OK(rdma_disconnect(pair.client));
    /* The end of the time wait comes much later. A second disconnection must not come at all. */
    struct rdma_cm_event *event;
    if (is_readable(pair.client->channel->fd, 25) && !rdma_get_cm_event(pair.client->channel, &event))
        EQUAL(event->event, RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

CASE(a_disconnection_reaches_both_ends_of_the_chosen_qp_once)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 4);
    struct pair spared = connect_to(listener, here), hit = connect_to(listener, here);
    EQUAL(softverbs_fault_fired(arm("cm=disconnect,qp=3")), 1);
    is_broken(hit);
    TRUE(!is_readable(spared.client->channel->fd, 0));
}

CASE(a_disconnection_waits_for_a_connection)
{
    int fault = arm("cm=disconnect");
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 4);
    EQUAL(softverbs_fault_fired(fault), 0);
    is_broken(connect_to(listener, here));
    EQUAL(softverbs_fault_fired(fault), 1);
}

CASE(the_nth_request_breaks_its_connection)
{
    struct pair pair = connect_to(listen_on(RDMA_PS_TCP, here, 4), here);
    int fault = arm("cm=disconnect,nth=2");
    check_send(pair.client, pair.server);
    EQUAL(softverbs_fault_fired(fault), 0);
    check_send(pair.server, pair.client);
    is_broken(pair);
}

CASE(a_request_gets_through_when_the_port_is_up_again)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 4);
    int fault = arm("port=down");
    struct rdma_cm_id *client = dial(RDMA_PS_TCP, here);
    TRUE(!is_readable(listener->channel->fd, 25));
    OK(softverbs_fault_clear(fault));
    answer(listener);
    EXPECT(client->channel, ESTABLISHED, 0);
}

CASE(a_fatal_error_removes_the_device_from_its_ids)
{
    struct rdma_cm_id *id = route_to(RDMA_PS_TCP, here), *unbound = new_id(RDMA_PS_TCP);
    add_qp(id);
    arm("fatal");
    EXPECT(id->channel, DEVICE_REMOVAL, 0);
    TRUE(!is_readable(unbound->channel->fd, 0));
    FAILS(rdma_connect(id, NULL), EIO);
    rdma_destroy_qp(id);
    OK(rdma_destroy_id(id));
}
