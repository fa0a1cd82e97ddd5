/* Channels that are destroyed while a thread still has them. These cases are not for a kernel device. */
#include "rig.h"

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/socket.h>

/* The library waits in `recv`. Holding the waiter there simulates a preemption. */
static __thread enum hold { NEVER, BEFORE_THE_WAIT, AFTER_THE_WAIT } hold;
static sem_t is_held, may_go;

static void stop_at(enum hold place)
{
    if (hold == place) {
        hold = NEVER;
        sem_post(&is_held);
        sem_wait(&may_go);
    }
}

ssize_t recv(int fd, void *buffer, size_t size, int flags)
{
    stop_at(BEFORE_THE_WAIT);
    if (hold == AFTER_THE_WAIT)
        sem_post(&is_held);
    ssize_t got = recvfrom(fd, buffer, size, flags, NULL, NULL);
    stop_at(AFTER_THE_WAIT);
    return got;
}

struct waiter {
    pthread_t thread;
    struct rdma_event_channel *channel;
    enum hold hold;
};

/* Returns the errno of the wait. */
static void *wait_for_event(void *argument)
{
    struct waiter *waiter = argument;
    struct rdma_cm_event *event;
    hold = waiter->hold;
    return (void *)(long)(rdma_get_cm_event(waiter->channel, &event) ? errno : 0);
}

static void start(struct waiter *waiter)
{
    OK(sem_init(&is_held, 0, 0));
    OK(sem_init(&may_go, 0, 0));
    OK(pthread_create(&waiter->thread, NULL, wait_for_event, waiter));
    OK(sem_wait(&is_held));
}

/* Not even a new channel with an event, which may have the old address and descriptor, wakes it. */
static void sleeps_on(struct waiter *waiter)
{
    void *result;
    rdma_destroy_event_channel(waiter->channel);
    struct rdma_cm_id *other = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(other, NULL, address(here, PORT), TIMEOUT_MS));
    OK(sem_post(&may_go));
    usleep(100000);
    pthread_cancel(waiter->thread);
    OK(pthread_join(waiter->thread, &result));
    EQUAL(result, PTHREAD_CANCELED);
    EXPECT(other->channel, ADDR_RESOLVED, 0);
}

CASE(a_thread_that_is_about_to_wait_sleeps_on)
{
    struct waiter waiter = {.channel = rdma_create_event_channel(), .hold = BEFORE_THE_WAIT};
    start(&waiter);
    sleeps_on(&waiter);
}

CASE(a_thread_sleeps_on_if_the_event_that_woke_it_is_gone)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct waiter waiter = {.channel = id->channel, .hold = AFTER_THE_WAIT};
    start(&waiter);
    OK(rdma_resolve_addr(id, NULL, address(here, PORT), TIMEOUT_MS));
    OK(sem_wait(&is_held));
    OK(rdma_destroy_id(id));
    sleeps_on(&waiter);
}

CASE(a_thread_that_asked_not_to_wait_is_not_put_to_sleep)
{
    struct waiter waiter = {.channel = rdma_create_event_channel(), .hold = BEFORE_THE_WAIT};
    void *result;
    OK(fcntl(waiter.channel->fd, F_SETFL, O_NONBLOCK));
    start(&waiter);
    rdma_destroy_event_channel(waiter.channel);
    OK(sem_post(&may_go));
    OK(pthread_join(waiter.thread, &result));
    EQUAL(result, EAGAIN);
}

CASE(a_destroyed_channel_is_refused)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_event *event;
    struct rdma_cm_id *id;
    rdma_destroy_event_channel(channel);
    FAILS(rdma_get_cm_event(channel, &event), ENOENT);
    FAILS(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), ENOENT);
    rdma_destroy_event_channel(channel);
}
