/* The datagram port space, and multicast. */
#include "rig.h"

#include <arpa/inet.h>

#define GROUP "239.1.2.3"

/* Sends as an event said to, and checks what each receiver gets. */
static void check_datagram(struct rdma_cm_id *from, struct rdma_ud_param *way,
                           struct rdma_cm_id **to, int count)
{
    char sent[] = "a datagram", got[count][sizeof(struct ibv_grh) + sizeof sent];
    struct ibv_wc wc;
    for (int i = 0; i < count; i++)
        OK(rdma_post_recv(to[i], NULL, got[i], sizeof got[i],
                          rdma_reg_msgs(to[i], got[i], sizeof got[i])));
    EQUAL(way->qkey, RDMA_UDP_QKEY);
    struct ibv_ah *ah = ibv_create_ah(from->pd, &way->ah_attr);
    TRUE(ah);
    OK(rdma_post_ud_send(from, NULL, sent, sizeof sent, rdma_reg_msgs(from, sent, sizeof sent), 0,
                         ah, way->qp_num));
    for (int i = 0; i < count; i++) {
        EQUAL(rdma_get_recv_comp(to[i], &wc), 1);
        EQUAL(wc.status, IBV_WC_SUCCESS);
        EQUAL(wc.src_qp, from->qp->qp_num);
        OK(strcmp(got[i] + sizeof(struct ibv_grh), sent));
    }
}

CASE(a_look_up_finds_the_servers_queue_pair)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_UDP, here, 1);
    struct rdma_cm_id *client = route_to(RDMA_PS_UDP, here);
    add_qp(client);
    OK(rdma_connect(client, &(struct rdma_conn_param){"who?", 5}));
    struct seen request = EXPECT(listener->channel, CONNECT_REQUEST, 0);
    EQUAL(request.ud.private_data_len, 180);
    OK(strcmp(request.data, "who?"));
    add_qp(request.id);
    OK(rdma_accept(request.id, &(struct rdma_conn_param){"me", 3}));

    struct seen found = EXPECT(client->channel, ESTABLISHED, 0);
    EQUAL(found.ud.private_data_len, 136);
    OK(strcmp(found.data, "me"));
    EQUAL(found.ud.qp_num, request.id->qp->qp_num);
    check_datagram(client, &found.ud, &request.id, 1);
    EQUAL(is_readable(listener->channel->fd, 0), false);
}

CASE(a_refused_look_up_is_unreachable)
{
    EXPECT(dial(RDMA_PS_UDP, here)->channel, UNREACHABLE, LOOKUP_NO_LISTENER);
    struct rdma_cm_id *listener = listen_on(RDMA_PS_UDP, here, 1), *client = dial(RDMA_PS_UDP, here);
    OK(rdma_reject(EXPECT(listener->channel, CONNECT_REQUEST, 0).id, "no", 3));
    OK(strcmp(EXPECT(client->channel, UNREACHABLE, LOOKUP_REFUSED).data, "no"));
}

static struct seen join(enum rdma_cm_mc_join_flags flags)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_UDP);
    OK(rdma_resolve_addr(id, address(here, 0), address(GROUP, 0), TIMEOUT_MS));
    EXPECT(id->channel, ADDR_RESOLVED, 0);
    add_qp(id);
    struct rdma_cm_join_mc_attr_ex attr = {
        RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, flags, address(GROUP, 0)};
    OK(rdma_join_multicast_ex(id, &attr, &here));
    struct seen joined = EXPECT(id->channel, MULTICAST_JOIN, 0);
    EQUAL(joined.ud.private_data, &here);
    EQUAL(joined.ud.qp_num, 0xffffff);
    return joined;
}

CASE(every_full_member_gets_a_multicast)
{
    struct rdma_cm_id *members[] = {join(RDMA_MC_JOIN_FLAG_FULLMEMBER).id,
                                    join(RDMA_MC_JOIN_FLAG_FULLMEMBER).id};
    struct seen sender = join(RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
    check_datagram(sender.id, &sender.ud, members, 2);

    /* Only a QP that is attached to no group can be destroyed. */
    OK(ibv_destroy_qp(sender.id->qp));
    EQUAL(ibv_destroy_qp(members[0]->qp), EBUSY);
    OK(rdma_leave_multicast(members[0], address(GROUP, 0)));
    FAILS(rdma_leave_multicast(members[0], address(GROUP, 0)), EADDRNOTAVAIL);
    OK(ibv_destroy_qp(members[0]->qp));
}

CASE(a_join_needs_a_bound_datagram_id_and_a_group)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_UDP), *connected = new_id(RDMA_PS_TCP);
    FAILS(rdma_join_multicast(id, address(GROUP, 0), NULL), EINVAL);
    OK(rdma_bind_addr(id, address(here, 0)));
    FAILS(rdma_join_multicast(id, address("0.0.0.0", 0), NULL), EINVAL);
    OK(rdma_bind_addr(connected, address(here, 0)));
    FAILS(rdma_join_multicast(connected, address(GROUP, 0), NULL), EINVAL);

    OK(rdma_join_multicast(id, address(GROUP, 0), NULL));
    TRUE(is_readable(id->channel->fd, TIMEOUT_MS));
    OK(rdma_leave_multicast(id, address(GROUP, 0)));
    EQUAL(is_readable(id->channel->fd, 0), false);
}
