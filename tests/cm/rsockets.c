/* Stream rsockets, which need the system's librdmacm. */
#include "rig.h"

#include <fcntl.h>
#include <rdma/rsocket.h>

enum { LENGTH = 1 << 20 };

static void echo(void)
{
    char buffer[5000];
    int listener = rsocket(AF_INET, SOCK_STREAM, 0);
    OK(rbind(listener, address(here, PORT), sizeof(struct sockaddr_in)));
    OK(rlisten(listener, 1));
    tell_parent();
    int peer = raccept(listener, NULL, NULL);
    TRUE(peer >= 0);
    for (ssize_t length; (length = rread(peer, buffer, sizeof buffer));)
        EQUAL(rwrite(peer, buffer, length), length);
    OK(rclose(peer));
}

CASE(an_rsocket_carries_a_stream_without_blocking)
{
    static char sent[LENGTH], got[LENGTH];
    for (int i = 0; i < LENGTH; i++)
        sent[i] = i % 251;
    struct child server = spawn(echo);
    await_child(server);

    int fd = rsocket(AF_INET, SOCK_STREAM, 0);
    OK(rfcntl(fd, F_SETFL, O_NONBLOCK));
    /* A quick peer can finish the handshake inside the call. */
    TRUE(!rconnect(fd, address(here, PORT), sizeof(struct sockaddr_in)) || errno == EINPROGRESS);
    for (ssize_t out = 0, in = 0, step; in < LENGTH;) {
        struct pollfd ready = {fd, POLLIN | (out < LENGTH ? POLLOUT : 0)};
        EQUAL(rpoll(&ready, 1, TIMEOUT_MS), 1);
        EQUAL(ready.revents & (POLLERR | POLLHUP), 0);
        if (ready.revents & POLLOUT && (step = rsend(fd, sent + out, LENGTH - out, 0)) > 0)
            out += step;
        if (ready.revents & POLLIN && (step = rrecv(fd, got + in, LENGTH - in, 0)) > 0)
            in += step;
    }
    OK(memcmp(got, sent, LENGTH));
    OK(rshutdown(fd, SHUT_WR));
    join_child(server);
    OK(rclose(fd));
}

CASE(an_rsocket_without_a_listener_is_refused)
{
    int fd = rsocket(AF_INET, SOCK_STREAM, 0);
    FAILS(rconnect(fd, address(here, PORT), sizeof(struct sockaddr_in)), ECONNREFUSED);
    OK(rclose(fd));
    FAILS(rlisten(fd, 1), EBADF);
}
