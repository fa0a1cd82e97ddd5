/* Event channels: waiting, acknowledging and migrating. */
#include "rig.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/time.h>

static void resolve(struct rdma_cm_id *id)
{
    OK(rdma_resolve_addr(id, NULL, address(here, PORT), TIMEOUT_MS));
}

CASE(a_channel_obeys_o_nonblock_and_edge_triggered_epoll)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct rdma_cm_event *event;
    struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0);
    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, id->channel->fd, &ready));
    OK(fcntl(id->channel->fd, F_SETFL, O_NONBLOCK));
    FAILS(rdma_get_cm_event(id->channel, &event), EAGAIN);

    resolve(id);
    EQUAL(epoll_wait(epoll, &ready, 1, TIMEOUT_MS), 1);
    EXPECT(id->channel, ADDR_RESOLVED, 0);
    FAILS(rdma_get_cm_event(id->channel, &event), EAGAIN);
    OK(rdma_resolve_route(id, TIMEOUT_MS));
    EQUAL(epoll_wait(epoll, &ready, 1, TIMEOUT_MS), 1);
}

static void ignore(int signal)
{
}

CASE(a_signal_interrupts_the_wait)
{
    struct rdma_cm_event *event;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL));
    FAILS(rdma_get_cm_event(channel, &event), EINTR);
}

static void *wait_for_event(void *id)
{
    struct rdma_cm_event *event;
    rdma_get_cm_event(((struct rdma_cm_id *)id)->channel, &event);
    return NULL;
}

static void *wait_for_request(void *listener)
{
    struct rdma_cm_id *id;
    rdma_get_request(listener, &id);
    return NULL;
}

static void cancel(void *(*wait)(void *), struct rdma_cm_id *id)
{
    pthread_t thread;
    void *result;
    OK(pthread_create(&thread, NULL, wait, id));
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    EQUAL(result, PTHREAD_CANCELED);
}

CASE(a_waiting_thread_can_be_cancelled)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *listener;
    cancel(wait_for_event, id);
    resolve(id);
    EXPECT(id->channel, ADDR_RESOLVED, 0);

    OK(rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP));
    OK(rdma_listen(listener, 1));
    cancel(wait_for_request, listener);
    OK(rdma_destroy_id(listener));
}

static atomic_bool acknowledged;

static void *destroy(void *id)
{
    OK(rdma_destroy_id(id));
    TRUE(acknowledged);
    return NULL;
}

CASE(destruction_waits_for_the_acknowledgement)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct rdma_event_channel *channel = id->channel;
    struct rdma_cm_event *event;
    pthread_t thread;
    resolve(id);
    OK(rdma_get_cm_event(channel, &event));
    OK(rdma_resolve_route(id, TIMEOUT_MS));
    TRUE(is_readable(channel->fd, TIMEOUT_MS));

    /* The event that was never taken disappears when the destruction begins. */
    OK(pthread_create(&thread, NULL, destroy, id));
    while (is_readable(channel->fd, 0))
        usleep(1000);
    acknowledged = true;
    OK(rdma_ack_cm_event(event));
    OK(pthread_join(thread, NULL));
}

CASE(events_follow_an_id_to_its_new_channel)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *staying;
    struct rdma_event_channel *old = id->channel, *new = rdma_create_event_channel();
    OK(rdma_create_id(old, &staying, NULL, RDMA_PS_TCP));
    resolve(id);
    TRUE(is_readable(old->fd, TIMEOUT_MS));
    resolve(staying);
    OK(rdma_migrate_id(id, new));
    EQUAL(id->channel, new);
    EQUAL(EXPECT(new, ADDR_RESOLVED, 0).id, id);
    EQUAL(EXPECT(old, ADDR_RESOLVED, 0).id, staying);
    EQUAL(is_readable(old->fd, 0), false);

    OK(rdma_migrate_id(id, NULL));
    OK(rdma_resolve_route(id, TIMEOUT_MS));
    EQUAL(id->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
    OK(rdma_migrate_id(id, old));
    EQUAL(id->event, NULL);
}

/* Linux fails this one: it leaves the new id on the old channel. */
CASE(a_waiting_request_follows_its_listener)
{
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1), *client = dial(RDMA_PS_TCP, here);
    struct rdma_event_channel *new = rdma_create_event_channel();
    TRUE(is_readable(listener->channel->fd, TIMEOUT_MS));
    OK(rdma_migrate_id(listener, new));
    EQUAL(answer(listener)->channel, new);
    EXPECT(client->channel, ESTABLISHED, 0);
    EXPECT(new, ESTABLISHED, 0);
}
