"""A small process that ends a node's workers when their lease has run out, even if the agent is frozen."""

import os
import select
import struct
import subprocess
import time
from contextlib import suppress

from aliquot._interpreter import command_for
from aliquot._node.machine import linux

_DEADLINE = struct.Struct("<d")  # On CLOCK_BOOTTIME.
_SWEEP_SECONDS = 0.05


class Watchdog:
    """The agent's end."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def kill_workers_at(self, moment: float) -> None:
        """This replaces the last deadline. A watchdog that has itself been killed is replaced too."""
        with suppress(OSError):  # The agent keeps its own lease as well, and calls again in a moment.
            if self._process is None or self._process.poll() is not None:
                self.close()
                command = command_for(__name__, "aliquot-watchdog")
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            assert self._process.stdin is not None
            os.set_blocking(self._process.stdin.fileno(), False)
            os.write(self._process.stdin.fileno(), _DEADLINE.pack(moment))

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()


def main() -> None:
    os.setpgid(0, 0)  # Ctrl-C and Ctrl-Z are for the agent.
    agent, deadline = os.getppid(), float("inf")
    while True:
        left = deadline - time.clock_gettime(time.CLOCK_BOOTTIME)
        if select.select([0], [], [], min(max(left, _SWEEP_SECONDS), 1.0))[0]:
            if not (news := os.read(0, 1 << 16)):
                return
            (deadline,) = _DEADLINE.unpack(news[-_DEADLINE.size :])
        elif left <= 0 and os.getppid() == agent:
            for pid in linux.descendants(agent):  # The agent adopts orphans, so none leaves this tree.
                if pid != os.getpid():
                    linux.kill(pid)
