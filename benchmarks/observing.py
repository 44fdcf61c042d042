"""What being observable costs: `calls` for batches of calls, and `dashboard` for a job of many actors.

`calls` compares nobody watching with `aliquot status --watch`.
Unwatched, a call costs one record on its worker's board. That cannot be switched off, so it is timed by
itself, and set against the whole call's CPU time and against the time between two calls of a batch.

`dashboard` compares nobody watching with the requests of an open overview page. The browser, which is
usually on another machine, is left out. The job's speed varies by more than the cost from one round to
the next, so the CPU time that the page's requests take is also measured by itself, while the job rests.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil

import aliquot
from aliquot._core import BOARD_SIZE, Board
from aliquot.util import state

BATCH = 1000
SECONDS = 2.0
ROUNDS = 3
PAGE_SECONDS, PAGE_ROUNDS, REST_SECONDS = 4.0, 7, 10.0
VIEWS = ("status", "waits", "jobs", "failures?most=3", "metrics?most=10", "actors?most=10", "groups?most=10")


@aliquot.remote
def echo(value: int) -> int:
    return value


@aliquot.remote(num_cpus=0)
class Echo:
    def echo(self, value: int) -> int:
        return value


def record_seconds(count: int = 200_000) -> float:
    """A worker makes the record from compiled code, so the cost of two calls from Python is taken off."""
    memory = os.memfd_create("board")
    os.ftruncate(memory, BOARD_SIZE)
    board, began = Board(memory), time.thread_time()
    for call in range(count):
        board.end(board.begin(call, 1, b"Echo.echo"), False)
    recorded = time.thread_time()
    for _ in range(count):
        board.open_lease(board.claim(1))  # Next to no work.
    return (2 * recorded - began - time.thread_time()) / count


def cpu_seconds() -> float:
    """Of this process and the runtime's."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (me, *me.children(recursive=True)))


def seconds_per_call(call: Callable[[int], Any]) -> tuple[float, float]:
    """By the clock, and in CPU time."""
    calls, cpu, began = 0, cpu_seconds(), time.perf_counter()
    while (took := time.perf_counter() - began) < SECONDS:
        aliquot.get([call(value) for value in range(BATCH)])
        calls += BATCH
    return took / calls, (cpu_seconds() - cpu) / calls


def while_watched(call: Callable[[int], Any], address: str) -> float:
    command = [sys.executable, "-m", "aliquot", "status", "--watch", "--json", "--address", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        assert watcher.stdout is not None and watcher.stdout.readline()
        try:
            return seconds_per_call(call)[0]
        finally:
            watcher.terminate()


def time_calls() -> None:
    address = aliquot.init("local")["address"]
    record = min(record_seconds() for _ in range(5))
    print(f"One record takes {record * 1e9:.0f} ns.\n")
    print("| Batch | Calls/s | Record / CPU time | Record / clock time | Calls/s, watched |")
    print("|---|--:|--:|--:|--:|")
    for name, call in {"tasks": echo.remote, "actor calls": Echo.remote().echo.remote}.items():
        seconds_per_call(call)
        rounds = [(*seconds_per_call(call), while_watched(call, address)) for _ in range(ROUNDS)]
        clock, cpu, watched = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {name} | {1 / clock:,.0f} | {record / cpu:.1%} | {record / clock:.1%} | {1 / watched:,.0f} |"
        )
    listed = len(state.list_tasks(limit=20_000))
    traced = sum(event["ph"] == "X" for event in aliquot.timeline() or ())
    print(f"\nAfterwards, list_tasks() has {listed:,} calls, and timeline() {traced:,}.")


def exact_cpu_seconds() -> float:
    """Of the runtime and the server. The ticks of `cpu_seconds` are too coarse for idle processes."""
    me = psutil.Process()
    clocks = (~process.pid << 3 | 2 for process in me.children(recursive=True))  # As clock_getcpuclockid(3).
    return sum(map(time.clock_gettime, clocks))


@contextmanager
def page_open(link: str, node_id: str) -> Iterator[None]:
    """Ask for what the overview page asks for, and as often."""
    base, _, token = link.partition("#")
    closed, opener = threading.Event(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def poll(path: str) -> None:
        request, pause = (
            urllib.request.Request(base + path, headers={"Authorization": f"Bearer {token}"}),
            0.0,
        )
        while not closed.wait(pause):
            with opener.open(request) as response:
                # Parsing the whole answer would hold this driver's GIL, which a browser does not.
                first_field = response.read().partition(b",")[0] + b"}"
            pause = json.loads(first_field).get("fresh_seconds", 1.0)

    paths = ["pulse", *(f"view/{view}" for view in (*VIEWS, f"gpus?node={node_id}"))]
    threads = [threading.Thread(target=poll, args=(path,)) for path in paths]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        closed.set()
        for thread in threads:
            thread.join()


def calls_per_second(actors: list[Any]) -> float:
    calls, began = 0, time.perf_counter()
    while (took := time.perf_counter() - began) < PAGE_SECONDS:
        calls += len(aliquot.get([actor.echo.remote(0) for actor in actors]))
    return calls / took


def resting_cores() -> float:
    before = exact_cpu_seconds()
    time.sleep(REST_SECONDS)
    return (exact_cpu_seconds() - before) / REST_SECONDS


def time_dashboard(count: int) -> None:
    address = aliquot.init("local", num_gpus=8)["address"]
    node_id, cores = aliquot.get_runtime_context().get_node_id(), len(os.sched_getaffinity(0))
    share = min(int(8 / (count + 8) * 10_000) / 10_000, 1)  # Each is on the map of GPUs, which costs most.
    actors = [Echo.options(num_gpus=share).remote() for _ in range(count)]
    aliquot.get([actor.echo.remote(0) for actor in actors])
    command = [sys.executable, "-m", "aliquot", "dashboard", "--port", "0", "--address", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            link, rounds = server.stdout.readline().strip(), []
            for _ in range(PAGE_ROUNDS):
                alone = calls_per_second(actors)
                with page_open(link, node_id):
                    rounds.append((alone, calls_per_second(actors)))
            unwatched = resting_cores()
            with page_open(link, node_id):
                watched = resting_cores()
        finally:
            server.terminate()
    speeds = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"| {count:,} actors | Calls/s | CPU time at rest, of {cores} cores |\n|---|--:|--:|")
    print(f"| Nobody looks | {speeds[0]:,.0f} | {unwatched / cores:.2%} |")
    print(f"| The page is open | {speeds[1]:,.0f} | {watched / cores:.2%} |")
    losses = sorted(1 - seen / alone for alone, seen in rounds)
    print(
        f"\nThe page slows the job by {statistics.median(losses):.1%} ({losses[0]:.1%} to {losses[-1]:.1%})."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("calls", "dashboard"), default="calls")
    parser.add_argument("--actors", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.what == "calls":
        time_calls()
    else:
        time_dashboard(arguments.actors)


if __name__ == "__main__":
    main()
