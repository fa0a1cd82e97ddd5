/* Calls that are newer than the headers that the tests are built with. */
#include "rig.h"

#define RDMA_CM_EVENT_ADDRINFO_RESOLVED 16
#define RDMA_CM_EVENT_USER 18

int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
                        uint64_t arg);
int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
                          const struct rdma_addrinfo *hints);
int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info);

CASE(a_program_can_write_its_own_event)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct rdma_cm_event *event;
    FAILS(rdma_write_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0), EINVAL);
    OK(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 5, 1ull << 40));
    OK(rdma_get_cm_event(id->channel, &event));
    EQUAL(event->event, RDMA_CM_EVENT_USER);
    EQUAL(event->status, 5);
    EQUAL(*(uint64_t *)&event->param, 1ull << 40);
}

CASE(a_name_resolves_with_an_event)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct rdma_addrinfo hints = {.ai_flags = RAI_NUMERICHOST}, *info;
    FAILS(rdma_query_addrinfo(id, &info), ENOENT);
    OK(rdma_resolve_addrinfo(id, here, "7471", &hints));
    EXPECT(id->channel, ADDRINFO_RESOLVED, 0);
    OK(rdma_query_addrinfo(id, &info));
    TRUE(is_address(info->ai_dst_addr, here));
    rdma_freeaddrinfo(info);

    FAILS(rdma_resolve_addrinfo(id, "not a number", "7471", &hints), EADDRNOTAVAIL);
    EQUAL(is_readable(id->channel->fd, 0), false);
    FAILS(rdma_query_addrinfo(id, &info), ENOENT);
}
