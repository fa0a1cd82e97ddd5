// One rank of a ring allreduce over gloo's ibverbs transport: gloo RANK SIZE DIRECTORY.
#include <cstdio>
#include <string>
#include <vector>

#include <gloo/allreduce_ring.h>
#include <gloo/barrier_all_to_all.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

// gloo aborts if a buffer is destroyed before its thread has seen the last send complete.
struct Farewell : gloo::BarrierAllToAll {
	using BarrierAllToAll::BarrierAllToAll;

	void run() override
	{
		BarrierAllToAll::run();
		for (auto &buffer : sendBuffers_)
			buffer->waitSend();
	}
};

int main(int, char **argv)
{
	const int rank = std::stoi(argv[1]), size = std::stoi(argv[2]), count = 100000;
	auto device = gloo::transport::ibverbs::CreateDevice({ "softverbs0", 1, 1 });
	auto context = std::make_shared<gloo::rendezvous::Context>(rank, size);
	gloo::rendezvous::FileStore store(argv[3]);
	context->connectFullMesh(store, device);

	std::vector<int> data(count);
	gloo::AllreduceRing<int> allreduce(context, { data.data() }, count);
	Farewell farewell(context);
	for (int round = 0; round < 3; round++) {
		for (int at = 0; at < count; at++)
			data[at] = (rank + 1) * (at + round);
		allreduce.run();
		for (int at = 0; at < count; at++) {
			if (data[at] != size * (size + 1) / 2 * (at + round)) {
				std::fprintf(stderr, "round %d: element %d is %d\n", round, at, data[at]);
				return 1;
			}
		}
	}
	// Nobody leaves while another still writes to it.
	farewell.run();
	// gloo's thread posts another receive after it has woken ours, under a lock that making a buffer
	// takes and a pair's destructor does not.
	for (int peer = 0; peer < size; peer++)
		if (peer != rank)
			context->getPair(peer)->createSendBuffer(context->nextSlot(), data.data(), sizeof(int));
}
