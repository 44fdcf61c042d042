"""A small process that ends a node's workers when their lease has run out, even if the agent is frozen.

It ends them sooner if the agent hangs while the machine runs on, and then tells the head, which need not wait
for the lease. The agent and the watchdog each write before they read. So either the watchdog finds that the
agent has woken, or the agent finds the verdict before it starts another worker.
"""

import json
import os
import select
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress

from aliquot._interpreter import command_for
from aliquot._node.machine import linux

_DEADLINE = struct.Struct("<d")  # On CLOCK_BOOTTIME.
_VERDICT = b"!"
_SWEEP_SECONDS = 0.05
_DYING_SECONDS = 2.0  # As long as the head allows for that after a lease.


class Watchdog:
    """The agent's end. `patience` is how long the agent may go without a call of `kill_workers_at`."""

    def __init__(self, head: str, node: str, patience: float) -> None:
        self.patience = patience
        self._command = [*command_for(__name__, "aliquot-watchdog"), json.dumps([head, node, patience])]
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def kill_workers_at(self, moment: float) -> bool:
        """Replace the last deadline. False means that it is too late: the agent was found hung."""
        with suppress(OSError):  # The agent keeps its own lease as well, and calls again in a moment.
            if self._running is None or self._running[0].poll() is not None:
                self.close()
                self._running = self._start()
            self._running[1].send(_DEADLINE.pack(moment))
            return self._running[1].recv(1) != _VERDICT
        return True

    def close(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            with running[1], running[0] as process:
                process.kill()

    def _start(self) -> "tuple[subprocess.Popen[bytes], socket.socket]":
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs:
            return subprocess.Popen(self._command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL), ours


def main() -> None:
    os.setpgid(0, 0)  # Ctrl-C and Ctrl-Z are for the agent.
    head, node, patience = json.loads(sys.argv[-1])
    agent, deadline = os.getppid(), float("inf")
    silence = 0.0  # Only the time in which this process ran counts, so a paused machine loses nothing.
    while True:
        left = deadline - time.clock_gettime(time.CLOCK_BOOTTIME)
        if _has_news(pause := min(max(left, _SWEEP_SECONDS), 1.0)):
            if not (news := _read_news()):
                return
            (deadline,), silence = _DEADLINE.unpack(news[-_DEADLINE.size :]), 0.0
        elif left <= 0:
            _kill_workers(agent)
        elif (silence := silence + pause) >= patience:
            os.write(0, _VERDICT)
            if not _has_news(0):
                for _ in range(int(_DYING_SECONDS / _SWEEP_SECONDS)):
                    _kill_workers(agent)
                    time.sleep(_SWEEP_SECONDS)
                _tell_head(head, node, patience)
                deadline = 0.0


def _has_news(seconds: float) -> bool:
    return bool(select.select([0], [], [], seconds)[0])


def _read_news() -> bytes:
    with suppress(ConnectionResetError):  # The agent died with the verdict unread.
        return os.read(0, 1 << 16)
    return b""


def _kill_workers(agent: int) -> None:
    if os.getppid() == agent:
        for pid in linux.descendants(agent):  # The agent adopts orphans, so none leaves this tree.
            if pid != os.getpid():
                linux.kill(pid)


def _tell_head(head: str, node: str, seconds: float) -> None:
    import uvloop

    from aliquot._wire.network import dial
    from aliquot._wire.security import Security

    with suppress(OSError):  # Then the head waits for the lease.
        hello = {"purpose": "hung", "node": node, "seconds": seconds}
        uvloop.run(dial(head, Security.from_environment(), hello)).close()
