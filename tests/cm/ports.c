/* Binding, and which listener an address reaches. */
#include "rig.h"

#include <arpa/inet.h>
#include <sys/resource.h>

/* The tests give the device's interface these addresses too. */
#define SECOND "192.0.2.7"
#define HERE6 "2001:db8::1"
/* And this one to another interface. */
#define ELSEWHERE "198.51.100.1"

static struct rdma_cm_id *with_option(int option)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    OK(rdma_set_option(id, RDMA_OPTION_ID, option, &(int){1}, sizeof(int)));
    return id;
}

static int try_bind(const char *text, int port)
{
    return rdma_bind_addr(new_id(RDMA_PS_TCP), address(text, port));
}

static void hold_ports(void)
{
    OK(try_bind(here, 1000));
    OK(try_bind("0.0.0.0", 1001));
    OK(try_bind("::", 1002));
    OK(rdma_bind_addr(with_option(RDMA_OPTION_ID_AFONLY), address("::", 1003)));
}

static void check_held_ports(void)
{
    FAILS(try_bind(here, 1000), EADDRINUSE);
    FAILS(try_bind("0.0.0.0", 1000), EADDRNOTAVAIL);
    FAILS(try_bind("::", 1000), EADDRNOTAVAIL);
    FAILS(rdma_bind_addr(with_option(RDMA_OPTION_ID_REUSEADDR), address(here, 1000)), EADDRINUSE);
    OK(try_bind(SECOND, 1000));
    OK(try_bind(HERE6, 1000));
    OK(rdma_bind_addr(new_id(RDMA_PS_UDP), address(here, 1000)));

    FAILS(try_bind(here, 1001), EADDRNOTAVAIL);
    FAILS(try_bind("0.0.0.0", 1001), EADDRNOTAVAIL);
    FAILS(try_bind("127.0.0.1", 1001), EADDRNOTAVAIL);
    FAILS(try_bind(here, 1002), EADDRNOTAVAIL);
    FAILS(try_bind(HERE6, 1003), EADDRNOTAVAIL);
    OK(try_bind("0.0.0.0", 1003));
}

CASE(ports_conflict_within_a_process)
{
    hold_ports();
    check_held_ports();
}

static void hold_ports_for_ever(void)
{
    hold_ports();
    tell_parent();
    pause();
}

CASE(ports_conflict_between_processes_until_the_holder_dies)
{
    struct child holder = spawn(hold_ports_for_ever);
    await_child(holder);
    check_held_ports();
    kill_child(holder);
    OK(try_bind(here, 1000));
}

CASE(a_port_is_shared_only_until_somebody_listens)
{
    struct rdma_cm_id *first = with_option(RDMA_OPTION_ID_REUSEADDR);
    struct rdma_cm_id *second = with_option(RDMA_OPTION_ID_REUSEADDR);
    OK(rdma_bind_addr(first, address(here, PORT)));
    OK(rdma_bind_addr(second, address(here, PORT)));
    FAILS(try_bind(here, PORT), EADDRINUSE);
    FAILS(rdma_listen(first, 1), EADDRINUSE);
    OK(rdma_destroy_id(second));
    OK(rdma_listen(first, 1));
    FAILS(rdma_bind_addr(with_option(RDMA_OPTION_ID_REUSEADDR), address(here, PORT)), EADDRINUSE);
    connect_to(first, here);
}

CASE(port_zero_picks_a_free_port)
{
    struct rdma_cm_id *bound = new_id(RDMA_PS_TCP), *unbound = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(bound, address(here, 0)));
    TRUE(bound->verbs && bound->pd && bound->port_num == 1);
    OK(rdma_listen(unbound, 0));
    EQUAL(unbound->verbs, NULL);
    int port = ntohs(rdma_get_src_port(bound));
    TRUE(port >= 32768 && rdma_get_src_port(unbound));
    FAILS(try_bind(here, port), EADDRINUSE);
    OK(rdma_destroy_id(bound));
    OK(try_bind(here, port));
}

CASE(clients_get_distinct_ports_without_a_descriptor_each)
{
    static bool used[1 << 16];
    struct rdma_event_channel *channel = rdma_create_event_channel();
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}));
    for (int i = 0; i < 500; i++) {
        struct rdma_cm_id *id;
        OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
        OK(rdma_resolve_addr(id, NULL, address(here, PORT), TIMEOUT_MS));
        EXPECT(channel, ADDR_RESOLVED, 0);
        EQUAL(used[rdma_get_src_port(id)], false);
        used[rdma_get_src_port(id)] = true;
    }
}

CASE(foreign_and_unreachable_addresses_are_refused)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    FAILS(try_bind("192.0.2.99", PORT), EADDRNOTAVAIL);
    FAILS(rdma_resolve_addr(id, address("192.0.2.99", 0), address(here, PORT), 1), EADDRNOTAVAIL);
    FAILS(rdma_resolve_addr(id, address("::", 0), address(here, PORT), 1), EINVAL);
    FAILS(rdma_resolve_addr(new_id(RDMA_PS_TCP), NULL, address("2001:db8:9::1", PORT), 1),
          ENETUNREACH);
}

CASE(each_address_reaches_its_own_listener)
{
    const char *addresses[] = {here, SECOND, HERE6};
    struct rdma_cm_id *listeners[3];
    for (int i = 0; i < 3; i++) {
        EXPECT(dial(RDMA_PS_TCP, addresses[i])->channel, REJECTED, ANY_STATUS);
        listeners[i] = listen_on(RDMA_PS_TCP, addresses[i], 1);
    }
    for (int i = 0; i < 3; i++) {
        struct pair pair = connect_to(listeners[i], addresses[i]);
        TRUE(is_address(rdma_get_local_addr(pair.server), addresses[i]));
        check_send(pair.client, pair.server);
    }
}

CASE(the_ipv6_wildcard_takes_ipv4_unless_told_not_to)
{
    struct rdma_cm_id *listener = with_option(RDMA_OPTION_ID_AFONLY);
    OK(rdma_bind_addr(listener, address("::", PORT)));
    OK(rdma_listen(listener, 1));
    EXPECT(dial(RDMA_PS_TCP, here)->channel, REJECTED, ANY_STATUS);
    connect_to(listener, HERE6);
    OK(rdma_destroy_id(listener));

    struct pair pair = connect_to(listen_on(RDMA_PS_TCP, "::", 1), here);
    check_send(pair.client, pair.server);
}

/* Soft-RoCE fails this one: it has no route for loopback addresses. */
CASE(loopback_addresses_reach_this_host)
{
    const char *cases[][2] = {{"127.0.0.1", "127.0.0.1"}, {"0.0.0.0", "127.0.1.1"},
                              {"0.0.0.0", "0.0.0.0"}, {"::1", "::1"}, {"::", "127.0.0.1"}};
    for (int i = 0; i < 5; i++) {
        struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, cases[i][0], 1);
        struct pair pair = connect_to(listener, cases[i][1]);
        check_send(pair.client, pair.server);
        check_send(pair.server, pair.client);
        OK(rdma_destroy_id(listener));
    }
}

CASE(an_address_of_another_interface_has_no_device)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    FAILS(try_bind(ELSEWHERE, PORT), ENODEV);
    OK(rdma_resolve_addr(id, NULL, address(ELSEWHERE, PORT), TIMEOUT_MS));
    EXPECT(id->channel, ADDR_ERROR, -ENODEV);
}

static void listen_on_the_second_address_for_ever(void)
{
    listen_on(RDMA_PS_TCP, SECOND, 1);
    tell_parent();
    pause();
}

CASE(two_processes_listen_on_one_port_of_different_addresses)
{
    struct child other = spawn(listen_on_the_second_address_for_ever);
    await_child(other);
    struct rdma_cm_id *listener = listen_on(RDMA_PS_TCP, here, 1), *client = dial(RDMA_PS_TCP, here);
    answer(listener);
    EXPECT(client->channel, ESTABLISHED, 0);
    kill_child(other);
}

static int given_port;

static void call_the_given_port(void)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, address(here, given_port), TIMEOUT_MS));
    EXPECT(id->channel, ADDR_RESOLVED, 0);
    OK(rdma_resolve_route(id, TIMEOUT_MS));
    EXPECT(id->channel, ROUTE_RESOLVED, 0);
    add_qp(id);
    OK(rdma_connect(id, NULL));
    EXPECT(id->channel, ESTABLISHED, 0);
}

CASE(an_id_that_could_not_resolve_can_listen_on_the_port_that_it_got)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, address(ELSEWHERE, PORT), TIMEOUT_MS));
    EXPECT(id->channel, ADDR_ERROR, -ENODEV);
    OK(rdma_listen(id, 1));
    TRUE(given_port = ntohs(rdma_get_src_port(id)));
    struct child client = spawn(call_the_given_port);
    answer(id);
    join_child(client);
}
