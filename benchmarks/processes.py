"""What a worker process costs, apart from any call: python benchmarks/processes.py [--preload torch]"""

import argparse
import asyncio
import itertools
import os
import statistics
import sys
import time

import psutil
import uvloop

from aliquot._node.processes.supervisor import Exit, Launch, Supervisor

WORKER_IMPORTS = ("asyncio", "msgpack", "cloudpickle", "uvloop")


def entry(payload: bytes, fds: list[int]) -> None:
    os.write(fds[0], b"!")
    time.sleep(3600)


class Workers:
    def __init__(self, preload: list[str]) -> None:
        self.supervisor = Supervisor("processes:entry", lambda *_: None, self._on_exit)
        self._launch = Launch(
            (sys.executable,), tuple(os.environ.items()), tuple(sys.path), (*WORKER_IMPORTS, *preload)
        )
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count()
        self._exits: dict[int, asyncio.Future[Exit]] = {}

    async def start(self) -> int:
        worker = next(self._ids)
        exit = self._exits[worker] = self._loop.create_future()
        reader, writer = os.pipe()
        entered = asyncio.Event()
        self._loop.add_reader(reader, entered.set)
        self.supervisor.spawn(worker, self._launch, {"OMP_NUM_THREADS": "1"}, None, b"", [writer])
        await entered.wait()
        self._loop.remove_reader(reader)
        if not os.read(reader, 1):
            sys.exit(f"The worker did not start: {await exit}")
        os.close(reader)
        return worker

    async def kill(self, worker: int) -> None:
        self.supervisor.kill(worker)
        await self._exits[worker]

    def _on_exit(self, worker: int, exit: Exit) -> None:
        self._exits.pop(worker).set_result(exit)


async def time_cycles(workers: Workers, count: int) -> None:
    starts, kills = [], []
    for _ in range(count):
        began = time.perf_counter()
        worker = await workers.start()
        entered = time.perf_counter()
        await workers.kill(worker)
        starts.append(entered - began)
        kills.append(time.perf_counter() - entered)
    for name, times in ("spawn to entry", starts), ("kill to exit", kills):
        print(f"{name}: {statistics.median(times) * 1e3:.2f} ms (median of {count}, back to back)")


async def measure_crowd(workers: Workers, count: int) -> None:
    began = time.perf_counter()
    await asyncio.gather(*(workers.start() for _ in range(count)))
    took = time.perf_counter() - began
    memory = sum(process.memory_full_info().pss for process in psutil.Process().children(recursive=True))
    print(f"{count} workers: up in {took:.2f} s, {memory / count / 1e6:.1f} MB PSS each with its keeper")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preload", nargs="*", default=[], help="modules for the fork server to import")
    parser.add_argument("--workers", type=int, default=500, help="how many to hold at once")
    options = parser.parse_args()
    workers = Workers(options.preload)
    try:
        began = time.perf_counter()
        await workers.kill(await workers.start())
        print(f"first worker, with its fork server: {time.perf_counter() - began:.3f} s")
        await time_cycles(workers, 300)
        await measure_crowd(workers, options.workers)
    finally:
        await workers.supervisor.close()


if __name__ == "__main__":
    uvloop.run(main())
