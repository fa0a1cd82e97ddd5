"""A write and a read with NIXL, from rank 1 to the memory of rank 0. Both ranks check the data."""

import ctypes
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from nixl import nixl_agent, nixl_agent_config  # type: ignore[import-not-found]

SIZE = 8 << 20
RANK = int(os.environ["RANK"])
PEER = f"rank{1 - RANK}"
WRITTEN, READ = (random.Random(seed).randbytes(SIZE) for seed in (1, 2))


def wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.002)


def exchange(name: str, ours: bytes) -> bytes:
    """Gives the peer our bytes through the working directory, and returns the peer's."""
    partial, theirs = Path(f"partial-{RANK}"), Path(f"{name}-{1 - RANK}")
    partial.write_bytes(ours)
    partial.rename(f"{name}-{RANK}")
    wait_until(theirs.exists)
    return theirs.read_bytes()


def main() -> None:
    agent = nixl_agent(f"rank{RANK}", nixl_agent_config(backends=["UCX"]))
    # The first half is written to rank 0, and the second half is read from it.
    memory = bytearray(WRITTEN + bytes(SIZE) if RANK == 1 else bytes(SIZE) + READ)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    region = agent.register_memory([(address, len(memory), 0, "")], "DRAM")
    agent.add_remote_agent(exchange("metadata", agent.get_agent_metadata()))
    remote_address = int(exchange("address", b"%d" % address))

    def transfer(operation: str, offset: int) -> None:
        local, remote = (
            agent.get_xfer_descs([(start + offset, SIZE, 0)], "DRAM")
            for start in (address, remote_address)
        )
        handle = agent.initialize_xfer(operation, local, remote, PEER, operation.encode())
        agent.transfer(handle)
        wait_until(lambda: agent.check_xfer_state(handle) != "PROC")
        assert agent.check_xfer_state(handle) == "DONE"
        agent.release_xfer_handle(handle)

    if RANK == 1:
        transfer("WRITE", 0)
        transfer("READ", SIZE)
    else:
        wait_until(lambda: agent.check_remote_xfer_done(PEER, b"WRITE"))
        wait_until(lambda: agent.check_remote_xfer_done(PEER, b"READ"))
    assert memory == WRITTEN + READ
    print("the data is right")

    exchange("done", b"")
    agent.remove_remote_agent(PEER)
    exchange("disconnected", b"")
    agent.deregister_memory(region)


main()
