"""A Supervisor whose reports can be awaited."""

import asyncio
import collections
import os
import sys
from pathlib import Path

import psutil

import aliquot
from aliquot._node.processes.supervisor import Launch, Supervisor

ENTRY = "tests.node.entries:main"
PATHS = (str(Path(__file__).parents[2]), str(Path(aliquot.__file__).parents[1]))


def launch(python=(sys.executable,), env=(), paths=(), preload=()):
    return Launch(
        tuple(python), tuple({**os.environ, **dict(env)}.items()), (*map(str, paths), *PATHS), preload
    )


class Harness:
    def __init__(self):
        self.supervisor = Supervisor(ENTRY, self._on_output, self._on_exit)
        self.lines = collections.defaultdict(list)
        self.exits = {}
        self.watched = collections.defaultdict(list)
        self.faults = []
        self.spawned = []
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: self.faults.append(context))
        self._changed = asyncio.Event()

    def spawn(self, source, how=None, env=None, cwd=None, fds=()):
        worker = len(self.spawned) + 1
        self.spawned.append(worker)
        self.supervisor.spawn(worker, how or launch(), env or {}, cwd, source.encode(), fds)
        return worker

    async def run(self, source, how=None, **options):
        """Return what a worker prints, which must end well."""
        worker = self.spawn(source, how, **options)
        exit = await self.exit(worker)
        assert exit.code == 0, exit
        return self.lines[worker, 1]

    async def tree(self, then="linger()", how=None):
        """Start a worker with descendants, and return it with their pids, its own first."""
        worker = self.spawn(f"grow_tree(); {then}", how)
        self.watched[worker] = [int(pid) for pid in (await self.first_line(worker)).split()]
        return worker, self.watched[worker]

    async def exit(self, worker):
        await self.until(lambda: worker in self.exits)
        return self.exits[worker]

    async def first_line(self, worker):
        await self.until(lambda: self.lines[worker, 1] or worker in self.exits)
        assert self.lines[worker, 1], self.exits[worker]
        return self.lines[worker, 1][0]

    async def until(self, condition):
        while not condition():
            self._changed.clear()
            await asyncio.wait_for(self._changed.wait(), 60)

    def _on_output(self, worker, pid, stream, lines):
        if worker in self.exits:
            self.faults.append(f"worker {worker} printed after its exit")
        self.lines[worker, stream] += lines
        self._changed.set()

    def _on_exit(self, worker, exit):
        if worker in self.exits:
            self.faults.append(f"worker {worker} exited twice")
        if alive := [pid for pid in (exit.pid, *self.watched[worker]) if pid and psutil.pid_exists(pid)]:
            self.faults.append(f"worker {worker} was reported gone while {alive} existed")
        self.exits[worker] = exit
        self._changed.set()


def named(name, root=None):
    """Return the live descendants of `root` that are a "forks" server, a "keeper" or a "worker"."""
    found = []
    for process in psutil.Process(root).children(recursive=True):
        try:
            if process.name() == f"aliquot-{name}" and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return found


async def eventually(condition, seconds=30):
    deadline = asyncio.get_running_loop().time() + seconds
    while not condition():
        assert asyncio.get_running_loop().time() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)
