"""Starts and kills workers, and reports each one's end only when its whole process tree is gone."""

from __future__ import annotations

import asyncio
import itertools
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from aliquot._node.forking import channel
from aliquot._node.forking.launch import (
    Launch,
    allow_more_descriptors,
    needs_fresh_interpreter,
    take_prestarted,
)
from aliquot._node.machine import linux
from aliquot._node.processes.keeper_link import Exit, Worker
from aliquot._node.processes.orphans import Orphans
from aliquot._node.processes.output import Outputs
from aliquot._node.processes.pool import Pool

__all__ = ["Exit", "Launch", "Supervisor", "needs_fresh_interpreter"]


class Supervisor:
    """Runs `entry(payload, fds)`, given as "module:function", in worker processes.

    Create it, one to a process, on the running loop. Until `close`, the process then adopts orphans.

    `on_output(worker_id, pid, 1 or 2, lines)` gets whole lines without their ends. `on_exit(worker_id, exit)`
    comes once for each spawn, after its last output, and never from within `spawn` or `kill`.
    """

    def __init__(
        self,
        entry: str,
        on_output: Callable[[int, int, int, list[str]], None],
        on_exit: Callable[[int, Exit], None],
    ) -> None:
        self._entry = entry
        self._on_output = on_output
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self._outputs = Outputs(self._loop)
        self._orphans = Orphans()
        self._pools: dict[Launch, Pool] = {}
        self._unfit: set[Launch] = set()  # Their fallbacks serve in their place.
        self._workers: dict[int, tuple[Worker, Pool]] = {}
        self._errand_ids = itertools.count(-1, -1)  # Below every worker's.
        self._errands: dict[int, asyncio.Future[Exit]] = {}
        self._closing = False
        self._all_exited = asyncio.Event()
        allow_more_descriptors()

    def warm(self, launch: Launch) -> None:
        """Start a fork server, and keep it until `retire`. If that fails, the first spawn will say why."""
        if not self._closing:
            self._pool(launch).warm()

    def adopt(self, launch: Launch, fd: int) -> None:
        """Take over the fork server that `launch.prestart` started in this process."""
        if booting := take_prestarted(fd):
            self._pool(launch).adopt(booting)

    def retire(self, launch: Launch) -> None:
        """End a fork server and its variants as soon as they have no workers. A spawn starts another."""
        plain = _plainest(launch)
        self._unfit = {known for known in self._unfit if _plainest(known) != plain}
        for known, pool in list(self._pools.items()):
            if known == launch or (not pool.kept_warm and _plainest(known) == plain):
                pool.retire()

    def spawn(
        self,
        worker_id: int,
        launch: Launch,
        env: Mapping[str, str | None],
        cwd: str | None,
        payload: bytes,
        fds: Sequence[int],
        cores: tuple[int, ...] = (),
    ) -> None:
        """Start a worker, which takes over `fds`. Any failure arrives as the `start_error` of its exit."""
        self._submit(
            Worker(worker_id, b"", tuple(fds), self._on_output), launch, (dict(env), cwd, cores, payload)
        )

    async def run(
        self,
        launch: Launch,
        env: Mapping[str, str],
        cwd: str | None,
        payload: bytes,
        on_lines: Callable[[list[str]], None],
    ) -> Exit:
        """Run `launch.entry` once, in a tree that ends as a worker's does. Cancelling this kills it."""
        id = next(self._errand_ids)
        exited = self._errands[id] = self._loop.create_future()
        errand = Worker(id, b"", (), lambda id, pid, stream, lines: on_lines(lines))
        self._submit(errand, launch, (dict(env), cwd, (), payload))
        self.retire(launch)
        try:
            return await asyncio.shield(exited)
        finally:
            self.kill(id)
            await exited

    def kill(self, worker_id: int) -> None:
        """SIGKILL a worker and all its descendants, whether it is yet to start, running or gone."""
        if worker_id in self._workers:
            worker, pool = self._workers[worker_id]
            if worker.keeper:
                worker.keeper.kill_worker()
            else:
                pool.withdraw(worker, Exit(0, None, int(signal.SIGKILL), "", None))

    def pid(self, worker_id: int) -> int | None:
        entry = self._workers.get(worker_id)
        return entry[0].pid or None if entry else None

    def tree_pids(self, worker_id: int) -> list[int]:
        """Return the worker's pid, then those of its descendants, orphaned ones too."""
        entry = self._workers.get(worker_id)
        if entry is None or (keeper := entry[0].keeper) is None:
            return []
        pid = entry[0].pid
        with suppress(OSError):  # With no descriptor free, the worker is all that we know of.
            return sorted(linux.descendants(keeper.pid), key=lambda found: found != pid)
        return [pid]

    def keepers(self) -> dict[int, int]:
        """The worker under each keeper, by the keeper's pid. All of a worker's tree descends from it."""
        return {worker.keeper.pid: id for id, (worker, _) in self._workers.items() if worker.keeper}

    def pause_output(self) -> None:
        """Stop reading, so that a worker blocks once its pipe is full. Exits still deliver what is left."""
        self._outputs.pause()

    def resume_output(self) -> None:
        self._outputs.resume()

    def hold_output(self, worker_id: int, held: bool) -> None:
        """Pause or resume the output of one worker."""
        for stream in self._workers[worker_id][0].streams if worker_id in self._workers else ():
            self._outputs.hold(stream, held)

    async def close(self) -> None:
        """Kill every worker and report its exit. No process of ours is left when this returns."""
        self._closing = True
        for worker_id in list(self._workers):
            self.kill(worker_id)
        for pool in list(self._pools.values()):
            pool.retire()
        if self._workers:
            await self._all_exited.wait()
        if lifetimes := [lifetime for pool in self._pools.values() for lifetime in pool.lifetimes]:
            await asyncio.wait(lifetimes)
        self._outputs.close()
        self._orphans.close()

    def _submit(self, worker: Worker, launch: Launch, request: tuple[object, ...]) -> None:
        try:
            if self._closing:
                raise ValueError("the node is shutting down")
            worker.request = channel.encode(request)
        except ValueError as error:
            worker.release_request()
            self._loop.call_soon(self._announce, worker.id, Exit(0, None, None, "", f"{error}."))
            return
        self._enqueue(worker, launch)

    def _enqueue(self, worker: Worker, launch: Launch) -> None:
        pool = self._pool(launch)
        self._workers[worker.id] = worker, pool
        pool.submit(worker)

    def _fall_back(self, launch: Launch, waiting: list[Worker]) -> None:
        self._unfit.add(launch)
        for worker in waiting:
            self._enqueue(worker, launch)

    def _pool(self, launch: Launch) -> Pool:
        while launch.fallback and launch in self._unfit:
            launch = launch.fallback
        pool = self._pools.get(launch)
        if pool is None:
            self._pools = {known: pool for known, pool in self._pools.items() if not pool.unused}
            pool = Pool(self._entry, launch, self._outputs, self._orphans, self._report, self._fall_back)
            self._pools[launch] = pool
        return pool

    def _report(self, worker_id: int, exit: Exit) -> None:
        del self._workers[worker_id]
        if self._closing and not self._workers:
            self._all_exited.set()
        self._announce(worker_id, exit)

    def _announce(self, worker_id: int, exit: Exit) -> None:
        if worker_id >= 0:
            self._on_exit(worker_id, exit)
        elif not (exited := self._errands.pop(worker_id)).cancelled():
            exited.set_result(exit)


def _plainest(launch: Launch) -> Launch:
    return _plainest(launch.fallback) if launch.fallback else launch
