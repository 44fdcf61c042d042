"""The agent's last line of defence: it ends the tree of a keeper that was itself killed.

Such a tree passes to the keeper's fork server or, if that is dead too, to the agent. Sessions tell it from
servers and keepers, which share one that every worker leaves and none can rejoin. An inherited mark tells
it from whatever else the agent's process has started.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from aliquot._node.machine import linux


class Orphans:
    def __init__(self) -> None:
        self.servers: set[int] = set()  # The pids of fork servers.
        self.sessions: set[int] = set()  # Those of fork servers that run or still have keepers.
        self._ended_sessions: set[int] = set()
        self._lost_workers: set[int] = set()  # One that was only just forked has yet to leave the session.
        self._next_sweep: asyncio.Future[None] | None = None
        linux.adopt_orphans()

    async def outlive(self, keeper: int, worker: int) -> None:
        """Return once a dying keeper has gone, with its worker (0 if it had none) and that one's tree."""
        await until(lambda: not linux.is_running(keeper))
        _reap(keeper)
        self._lost_workers.add(worker)
        await self._sweep_soon()
        self._lost_workers.discard(worker)

    async def end_server(self, pid: int, sessions: set[int]) -> None:
        """End what a server with no more keepers has left, such as the children of its wrapper."""
        self.servers.discard(pid)
        self.sessions -= sessions
        self._ended_sessions |= sessions
        await self._sweep_soon()
        self._ended_sessions -= sessions

    def close(self) -> None:
        linux.adopt_orphans(False)

    async def _sweep_soon(self) -> None:
        if self._next_sweep is None:  # Many keepers lost at once share one.
            self._next_sweep = asyncio.ensure_future(self._sweep())
        await asyncio.shield(self._next_sweep)

    async def _sweep(self) -> None:
        self._next_sweep = None
        # Twice, since a list of children can skip one while another exits.
        await until(lambda: not self._kill_strays() and not self._kill_strays())

    def _kill_strays(self) -> bool:
        """Kill the adopted processes, and say whether there may have been any."""
        found = False
        # A dead server's pid may be a stranger's by now, but never in our sessions.
        servers = [pid for pid in self.servers if _session(pid) in self.sessions]
        for parent in (*servers, os.getpid()):  # Ourselves last: a dying server's children come to us.
            for pid in linux.children(parent):
                session = _session(pid)
                if session is None:  # Just reaped, so its children have moved since we listed them.
                    found = True
                elif self._is_stray(pid, session, under_server=parent != os.getpid()):
                    linux.kill(pid)
                    linux.kill(-pid)
                    _reap(pid)
                    found = True
        return found

    def _is_stray(self, pid: int, session: int, under_server: bool) -> bool:
        if session in self.sessions:
            return pid in self._lost_workers
        if under_server or session in self._ended_sessions:
            return True
        return session != os.getsid(0) and linux.may_bear_mark(pid, os.getpid())


def _reap(pid: int) -> None:
    with suppress(ChildProcessError):  # Then its fork server does it.
        os.waitpid(pid, os.WNOHANG)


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
