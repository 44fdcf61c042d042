"""The rows of scaling.py that set aliquot beside Ray: preloading, idling and memory."""

import contextlib
import importlib
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from harness.timing import Plan

IDLE_SECONDS = 3
ACTORS = {"aliquot": 500, "ray": 10}  # 500 of Ray's would not fit in a small machine's memory.

plan = Plan.from_argv()
rt = importlib.import_module(plan.runtime)


@contextlib.contextmanager
def started(**options: Any) -> Iterator[None]:
    rt.init(num_cpus=plan.cores, num_gpus=4, include_dashboard=False, **options)
    try:
        assert rt.get(rt.remote(lambda: 7).remote()) == 7
        yield
    finally:
        rt.shutdown()


@rt.remote(num_cpus=0)
class Echo:
    def echo(self, value: int) -> int:
        return value


@rt.remote(num_cpus=0, num_gpus=1)
class UsesTorch:
    def describe(self) -> tuple[str, int, float]:
        import torch

        return os.environ["CUDA_VISIBLE_DEVICES"], torch.get_num_threads(), torch.rand(1).item()


def torch_actor_ms() -> float:
    with started(**({"preload": ["torch"]} if plan.runtime == "aliquot" else {})):
        actors, answers, took = [], [], []
        for _ in range(3):
            start = time.perf_counter()
            actors.append(UsesTorch.remote())
            answers.append(rt.get(actors[-1].describe.remote()))
            took.append(time.perf_counter() - start)
    devices, threads, draws = map(set, zip(*answers, strict=True))
    assert len(devices) == len(draws) == len(actors) and threads == {1}, answers
    return 1000 * statistics.median(took)


def processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_nanoseconds(processes: list[psutil.Process]) -> dict[Path, int]:
    """By thread, from the scheduler's own count: the usual one ticks only every 10 ms."""
    used = {}
    for process in processes:
        with contextlib.suppress(OSError):  # It has ended.
            for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                used[path] = int(path.read_text().split()[0])
    del used[Path(f"/proc/{os.getpid()}/task/{os.getpid()}/schedstat")]  # This thread, measuring.
    return used


def idle_cpu_ms() -> float:
    with started():
        actors = [Echo.remote() for _ in range(2)]
        assert rt.get([actor.echo.remote(7) for actor in actors]) == [7, 7]
        time.sleep(IDLE_SECONDS)  # Start-up and the release of idle workers are not idling.
        before = cpu_nanoseconds(processes())
        time.sleep(IDLE_SECONDS)
        after = cpu_nanoseconds(processes())
    return sum(used - before.get(thread, 0) for thread, used in after.items()) / 1e6 / IDLE_SECONDS


def proportional_megabytes() -> float:
    total = 0
    for process in processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e6


def actor_mb() -> float:
    count = ACTORS[plan.runtime]
    with started():
        before = proportional_megabytes()
        actors = [Echo.remote() for _ in range(count)]
        assert rt.get([actor.echo.remote(7) for actor in actors]) == [7] * count
        assert len(processes()) > count, "The actors are not this process's descendants."
        return (proportional_megabytes() - before) / count


plan.measure([torch_actor_ms, idle_cpu_ms, actor_mb])
