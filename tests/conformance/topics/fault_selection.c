/* Which calls and requests a fault selects, and the functions of softverbs.h. */
#include "../harness/faults.h"

/* A bit for each of the next 60 queries that fails. */
static uint64_t failing_queries(void)
{
	uint64_t failures = 0;
	for (int i = 0; i < 60; i++)
		failures |= (uint64_t)!!ibv_query_device(context, &device) << i;
	return failures;
}

static uint64_t picked_by(const char *selectors)
{
	int fault = arm("call=ibv_query_device,%s", selectors);
	uint64_t failures = failing_queries();
	OK(softverbs_fault_clear(fault));
	FIRED(fault, __builtin_popcountll(failures));
	EQUAL(failing_queries(), 0);
	return failures;
}

SOLO(by_count)
{
	EQUAL(picked_by("nth=3"), 0x4);
	EQUAL(picked_by("nth=2..4"), 0xe);
	EQUAL(picked_by("every=4,times=3"), 0x888);
	EQUAL(picked_by("nth=57.."), 0xfull << 56);
}

SOLO(by_a_probability_that_the_seed_repeats, .options = "--seed=7")
{
	EQUAL(picked_by("probability=50%"), 0xb392e4a8f9148f6);
	EQUAL(picked_by("probability=50%"), 0xb392e4a8f9148f6);
}

SOLO(by_time)
{
	EQUAL(picked_by("after=10min"), 0);
	double start = now();
	int fault = arm("call=ibv_query_device,after=20ms,nth=2");
	UNTIL(ibv_query_device(context, &device));
	CHECK(now() - start >= 0.02);
	FIRED(fault, 1);

	start = now();
	arm("call=ibv_query_device,for=20ms");
	UNTIL(!ibv_query_device(context, &device));
	CHECK(now() - start >= 0.02);
	EQUAL(failing_queries(), 0);
}

SOLO(by_qp_and_by_peer)
{
	struct end *a = END(), *b = END(), *unconnected = END();
	join(a, b);
	char by_number[32], by_peer[32];
	snprintf(by_number, sizeof by_number, "qp=%u", a->qp->qp_num);
	snprintf(by_peer, sizeof by_peer, "peer=%#x", a->qp->qp_num);
	const struct { const char *selector; int hits; } choices[] = {
		{ "qp=2", 2 }, { "qp=3", 4 }, { by_number, 1 }, { by_peer, 2 }, { "peer=127.0.0.1", 3 }, { "peer=192.0.2.9", 0 },
	};
	for (int i = 0; i < COUNT(choices); i++) {
		struct end *ends[] = { a, b, unconnected };
		int fault = arm("call=ibv_query_qp,%s", choices[i].selector), hits = 0;
		for (int at = 0; at < 3; at++)
			hits |= !!ibv_query_qp(ends[at]->qp, &(struct ibv_qp_attr){ 0 }, 0, &(struct ibv_qp_init_attr){ 0 }) << at;
		EQUAL(hits, choices[i].hits);
		OK(softverbs_fault_clear(fault));
	}

	arm("op=any,qp=3");
	arm("op=recv,qp=1");
	carries_a_send(a, b);
	receive(a, 1, 0, 8);
	FAILS(b, IBV_WC_REM_OP_ERR, IBV_WR_SEND);
}

SOLO(by_device, .options = "--devices=2 --fault=call=ibv_reg_mr,device=softverbs1 --fault=port=down,device=softverbs1")
{
	struct ibv_context *other = MADE(ibv_open_device(MADE(ibv_get_device_list(NULL))[1]));
	REFUSED(ibv_reg_mr(MADE(ibv_alloc_pd(other)), pages(4096), 8, 0), ENOMEM);
	new_mr(pages(4096), 8, 0);
	EQUAL(port.state, IBV_PORT_ACTIVE);
	OK(ibv_query_port(other, 1, &port));
	EQUAL(port.state, IBV_PORT_DOWN);
}

SOLO(by_program, .options = "--fault=call=ibv_alloc_pd,program=another")
{
	int fault = arm("call=ibv_alloc_pd,program=%s", program_invocation_short_name);
	REFUSED(ibv_alloc_pd(context), ENOMEM);
	FIRED(fault, 1);
	FIRED(SOFTVERBS_ALL_FAULTS, 1);
}

SOLO(a_child_counts_afresh_and_has_only_the_faults_of_the_run, .options = "--fault=call=ibv_create_cq,nth=2")
{
	new_cq(1);
	arm("call=ibv_alloc_pd");
	pid_t child = fork_worker();
	if (!child) {
		open_device();
		new_cq(1);
		REFUSED(ibv_create_cq(context, 1, NULL, NULL, 0), ENOMEM);
		_exit(0);
	}
	exits_cleanly(child);
	REFUSED(ibv_create_cq(context, 1, NULL, NULL, 0), ENOMEM);
}

SOLO(what_can_never_fire_is_refused)
{
	const char *specs[] = { "", "drop=0%", "call=ibv_nothing", "fatal,device=other", "fatal,program=other", "\xff", NULL };
	for (int i = 0; i < COUNT(specs); i++)
		REFUSED(softverbs_fault_arm(specs[i]) != -1, EINVAL);
	REFUSED(softverbs_fault_fired(1000) != -1, ENOENT);
	REFUSED(softverbs_fault_clear(-1) != -1, ENOENT);

	for (int i = 0; i < 8; i++)
		arm("op=recv");
	REFUSED(softverbs_fault_arm("op=recv") != -1, EINVAL);
	OK(softverbs_fault_clear(SOFTVERBS_ALL_FAULTS));
	arm("op=recv");
}

static atomic_bool is_over;

static void *arm_and_clear(void *unused)
{
	const char *specs[] = { "call=ibv_poll_cq,after=1min", "op=any,after=1min", "op=recv,after=1min", "latency=1us" };
	for (int i = 0; !is_over; i++) {
		int fault = arm("%s", specs[i % COUNT(specs)]);
		usleep(20);
		OK(softverbs_fault_clear(fault));
	}
	return unused;
}

PAIR(faults_come_and_go_during_traffic, .processes = true)
{
	struct end *e = CONNECTED();
	pthread_t thread = start_thread(arm_and_clear, NULL);
	for (int i = 0; i < 200; i++)
		peers_can_talk(e);
	is_over = true;
	join_thread(thread);
}
