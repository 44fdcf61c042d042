"""The agent's last line of defence: it ends the tree of a keeper that was itself killed.

Such a tree passes to the keeper's fork server or, if that is dead too, to the agent. Sessions tell it from
their rightful children: keepers stay in their server's session, and no process can return to one it left.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from aliquot._node import linux


class Orphans:
    def __init__(self) -> None:
        self.servers: set[int] = set()  # The pids of running fork servers.
        self.sessions: set[int] = set()  # Those of fork servers that run or still have keepers.
        self._older_children = set(linux.children(os.getpid()))
        self._lost_workers: set[int] = set()  # One that was only just forked has yet to leave the session.
        self._next_sweep: asyncio.Future[None] | None = None
        linux.adopt_orphans()

    async def outlive(self, keeper: int, worker: int) -> None:
        """Return once a dying keeper has gone, with its worker (0 if it had none) and that one's tree."""
        await until(lambda: not linux.is_running(keeper))
        with suppress(ChildProcessError):
            os.waitpid(keeper, os.WNOHANG)
        self._lost_workers.add(worker)
        await self.sweep()
        self._lost_workers.discard(worker)

    async def sweep(self) -> None:
        if self._next_sweep is None:  # Many keepers lost at once share one.
            self._next_sweep = asyncio.ensure_future(self._sweep())
        await asyncio.shield(self._next_sweep)

    def close(self) -> None:
        linux.adopt_orphans(False)

    async def _sweep(self) -> None:
        self._next_sweep = None
        self._older_children = {pid for pid in self._older_children if _session(pid) is not None}
        # Twice, since a list of children can skip one while another exits.
        await until(lambda: not self._kill_strays() and not self._kill_strays())

    def _kill_strays(self) -> bool:
        """Kill the adopted processes, and say whether there may have been any."""
        rightful = self.sessions | {os.getsid(0)}
        found = False
        # A dead server's pid may be a stranger's by now, but never in our sessions.
        servers = [pid for pid in self.servers if _session(pid) in self.sessions]
        for parent in (*servers, os.getpid()):  # Ourselves last: a dying server's children come to us.
            for pid in set(linux.children(parent)) - self._older_children:
                try:
                    if os.getsid(pid) in rightful and pid not in self._lost_workers:
                        continue
                    linux.kill(pid)
                    linux.kill(-pid)
                    os.waitpid(pid, os.WNOHANG)
                except (ProcessLookupError, ChildProcessError):
                    pass  # Its fork server reaps it.
                found = True
        return found


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None


async def until(condition: Callable[[], bool]) -> None:
    """Poll for something that is about to happen. Only the ends of servers and lost keepers need this."""
    pause = 0.001
    while True:
        with suppress(OSError):  # With no descriptor free to read /proc, the answer is "not yet".
            if condition():
                return
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.1)
