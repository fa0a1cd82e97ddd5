/* What a profile's driver does beyond its limits: sizing queues, arming CQs, and forks. */
#include "../harness/fixture.h"

#include <sys/resource.h>

#define AS(profile) .options = "--profile " profile, .shared_memory = true
#define CAP(...) ((struct ibv_qp_cap){ .max_send_wr = __VA_ARGS__ })

/* Queue sizes */

/* What an RC QP gets, or zeros if it is refused. With no `operations` it is a plain one. */
static struct ibv_qp_cap granted(struct ibv_qp_cap cap, uint64_t operations)
{
	struct ibv_cq *cq = new_cq(1);
	struct ibv_qp_init_attr_ex init = {
		.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = cap, .pd = pd, .send_ops_flags = operations,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (operations ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
	};

	if (ibv_create_qp_ex(context, &init))
		return init.cap;
	EQUAL(errno, EINVAL);
	return CAP(0);
}

SOLO(mlx5_bounds_the_bytes_of_a_send_queue, AS("mlx5"))
{
	uint32_t most = device.max_qp_wr;

	EQUAL(granted(CAP(8192, 1, 1, 1), 0).max_send_wr, 8192);
	EQUAL(granted(CAP(8193, 1, 1, 1), 0).max_send_wr, 0);
	EQUAL(granted(CAP(8192, 1, 1, 1, 64), 0).max_send_wr, 0);
	EQUAL(granted(CAP(most, 1, 1, 1), IBV_QP_EX_WITH_RDMA_WRITE).max_send_wr, most);
	EQUAL(granted(CAP(most, 1, 1, 1), IBV_QP_EX_WITH_LOCAL_INV).max_send_wr, 0);
}

SOLO(mlx5_takes_the_header_from_send_ops_flags, AS("mlx5"))
{
	EQUAL(granted(CAP(1, 1, 1, 1), IBV_QP_EX_WITH_SEND).max_inline_data, 44);
	EQUAL(granted(CAP(1, 1, 1, 1), IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ).max_inline_data, 28);
	EQUAL(granted(CAP(1, 1, 1, 1), IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP).max_inline_data, 12);
	EQUAL(granted(CAP(1, 1, 1, 1), 0).max_inline_data, 60);
	EQUAL(granted(CAP(1, 1, 1, 1, 988), IBV_QP_EX_WITH_RDMA_WRITE).max_inline_data, 988);
}

SOLO(mlx5_rounds_queues_up_and_all_of_them_can_be_used, AS("mlx5"))
{
	struct end *a = END(.depth = 100, .sges = 3), *b = END();

	/* WQEs of 320 bytes, in 32 KiB. */
	CHECK(a->cap.max_send_wr == 102 && a->cap.max_send_sge == 3);
	CHECK(a->cap.max_recv_wr == 128 && a->cap.max_recv_sge == 4);
	EQUAL(granted(CAP(1, 1, 1, 1), 0).max_recv_wr, 4);
	EQUAL(granted(granted(CAP(1, 1, 1, device.max_sge), 0), 0).max_recv_sge, 32);
	join(a, b);
	for (uint32_t i = 0; i < a->cap.max_send_wr; i++)
		POST(a, IBV_WR_RDMA_WRITE, .length = 8);
	EQUAL(try_post(a, OP(IBV_WR_RDMA_WRITE, .length = 8)), ENOMEM);
	for (uint32_t i = 0; i < a->cap.max_recv_wr; i++)
		receive(a, i, 0, 8);
	EQUAL(try_receive(a, 0, NULL, 0), ENOMEM);
}

/* Arming */

static void arms_with_a_completion_waiting(bool raises_event)
{
	struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
	struct end *a = END(), *b = END(.cq = MADE(ibv_create_cq(context, 8, NULL, channel, 0)));
	struct ibv_cq *cq;

	join(a, b);
	receive(b, 1, 0, 8);
	DO(a, IBV_WR_SEND, .length = 8);
	OK(ibv_req_notify_cq(b->cq, 1));
	CHECK(!readable(channel->fd, QUIET_MS));
	OK(ibv_req_notify_cq(b->cq, 0));
	if (raises_event)
		OK(ibv_get_cq_event(channel, &cq, &(void *){ NULL }));
	/* One completion raises one event at most, which `ib_send_lat -e` counts on. */
	OK(ibv_req_notify_cq(b->cq, 0));
	CHECK(!readable(channel->fd, QUIET_MS));
	receive(b, 2, 0, 8);
	receive(b, 3, 0, 8);
	DO(a, IBV_WR_SEND, .length = 8);
	OK(ibv_get_cq_event(channel, &cq, &(void *){ NULL }));
	/* A completion that has been polled raises no event. */
	DO(a, IBV_WR_SEND, .length = 8);
	for (int id = 1; id <= 3; id++)
		succeeds(b->cq, id);
	OK(ibv_req_notify_cq(b->cq, 0));
	CHECK(!readable(channel->fd, QUIET_MS));
}

SOLO(mthca_raises_the_event_when_it_is_armed_late, AS("mthca-memfree")) { arms_with_a_completion_waiting(true); }
SOLO(mlx4_raises_the_event_when_it_is_armed_late, AS("mlx4")) { arms_with_a_completion_waiting(true); }
SOLO(mlx5_raises_the_event_when_it_is_armed_late, AS("mlx5")) { arms_with_a_completion_waiting(true); }
SOLO(rxe_raises_no_event_when_it_is_armed_late, AS("rxe")) { arms_with_a_completion_waiting(false); }

/* Forks */

static bool child_has(uint8_t *byte)
{
	int status;
	pid_t child = fork();

	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
		signal(SIGSEGV, SIG_DFL);
		peek(byte);
		_exit(0);
	}
	EQUAL(waitpid(child, &status, 0), child);
	CHECK(!status || WTERMSIG(status) == SIGSEGV);
	return !status;
}

SOLO(ibv_fork_init_keeps_a_regions_whole_pages_from_the_child, AS("mlx4"))
{
	size_t page = getpagesize();
	uint8_t *memory = pages(4 * page);

	OK(ibv_fork_init());
	struct ibv_mr *across = new_mr(memory + 2 * page - 1, 2, 0), *inside = new_mr(memory + page + 8, 8, 0);
	CHECK(child_has(memory + page - 1) && child_has(memory + 3 * page));
	CHECK(!child_has(memory + page) && !child_has(memory + 3 * page - 1));
	OK(ibv_dereg_mr(across));
	CHECK(!child_has(memory + page) && child_has(memory + 2 * page));
	OK(ibv_dereg_mr(inside));
	CHECK(child_has(memory + page));
}

SOLO(a_child_that_lacks_the_heap_can_still_exec, AS("mlx4"))
{
	OK(ibv_fork_init());
	for (int i = 0; i < 100; i++)
		new_mr(MADE(malloc(1000)), 1000, 0), END();
	pid_t child = fork();
	if (!child)
		execve("/bin/true", (char *[]){ "true", NULL }, (char *[]){ NULL }), _exit(1);
	exits_cleanly(child);
}

SOLO(on_newer_adapters_the_child_has_every_page, AS("mlx5"))
{
	OK(ibv_fork_init());
	CHECK(child_has(new_mr(pages(4096), 4096, 0)->addr));
}

/* Advertised flags */

SOLO(an_implicit_region_needs_its_flag, .unopened = true)
{
	FILE *file = MADE(fopen("own.toml", "w"));

	fputs("version = 1\nadvertised.general_odp_caps = 1\n", file);
	OK(fclose(file));
	OK(setenv("SOFTVERBS_PROFILE", "own.toml", 1));
	open_device();
	new_mr(pages(4096), 4096, IBV_ACCESS_ON_DEMAND);
	REFUSED(ibv_reg_mr(pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
}
