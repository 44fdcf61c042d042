"""Two processes and a blocking Unix socket, with no runtime."""

import os
import socket

from harness.timing import Plan


def round_trips_per_second(plan: Plan, size: int) -> float:
    ours, theirs = socket.socketpair()
    sent, received = b"\1" * size, bytearray(size)
    if (child := os.fork()) == 0:
        ours.close()
        while theirs.recv_into(received, size, socket.MSG_WAITALL):
            theirs.sendall(received)
        os._exit(0)

    def step() -> None:
        ours.sendall(sent)
        assert ours.recv_into(received, size, socket.MSG_WAITALL) == size

    with ours, theirs:
        rate = plan.rate(step)
    os.waitpid(child, 0)
    assert received == sent
    return rate
