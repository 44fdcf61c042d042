"""What being observable costs: `calls` for batches of calls, and `dashboard` for a job of many actors.

`calls` compares nobody watching with `aliquot status --watch`.
Unwatched, a call costs one record on its worker's board. That cannot be switched off, so it is timed by
itself, and set against the whole call's CPU time and against the time between two calls of a batch.

`dashboard` compares nobody watching with the requests of an open overview page. The browser, which is
usually on another machine, is left out. The job's speed varies by more than the cost from one round to
the next, so the CPU time that the page's requests take is also measured by itself.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from multiprocessing.synchronize import Event
from typing import Any

import psutil

import aliquot
from aliquot._core import BOARD_SIZE, Board
from aliquot.util import state

BATCH = 1000
SECONDS = 2.0
ROUNDS = 3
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


def poll(url: str, token: str, opened: Event) -> None:
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while opened.wait():
        with opener.open(request) as response:
            first_field = response.read().partition(b",")[0] + b"}"  # Parsing the rest is a browser's work.
        time.sleep(json.loads(first_field).get("fresh_seconds", 1.0))


def be_the_page(link: str, node_id: str, opened: Event) -> None:
    """While `opened` is set, ask for what the overview page asks for, and as often."""
    base, _, token = link.partition("#")
    paths = ["pulse", *(f"view/{view}" for view in (*VIEWS, f"gpus?node={node_id}"))]
    for path in paths:
        threading.Thread(target=poll, args=(base + path, token, opened), daemon=True).start()
    threading.Event().wait()


def run_job(actors: list[Any], pids: list[int], seconds: float) -> tuple[float, float]:
    """Calls a second, and the part of the machine that these processes took meanwhile."""
    clocks = [~pid << 3 | 2 for pid in pids]  # As clock_getcpuclockid(3). Ticks would be too coarse.
    calls, cpu, began = 0, sum(map(time.clock_gettime, clocks)), time.perf_counter()
    while (took := time.perf_counter() - began) < seconds:
        calls += len(aliquot.get([actor.echo.remote(0) for actor in actors]))
    return calls / took, (sum(map(time.clock_gettime, clocks)) - cpu) / took / len(os.sched_getaffinity(0))


def time_dashboard(count: int, rounds: int, seconds: float) -> None:
    address = aliquot.init("local", num_gpus=8)["address"]
    (agent,), node_id = psutil.Process().children(), aliquot.get_runtime_context().get_node_id()
    share = min(int(8 / (count + 8) * 10_000) / 10_000, 1)  # Each is on the map of GPUs, which costs most.
    actors = [Echo.options(num_gpus=share).remote() for _ in range(count)]
    aliquot.get([actor.echo.remote(0) for actor in actors])
    command = [sys.executable, "-m", "aliquot", "dashboard", "--port", "0", "--address", address]
    spawning, unwatched, watched = multiprocessing.get_context("spawn"), [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        link, opened, pids = server.stdout.readline().strip(), spawning.Event(), [agent.pid, server.pid]
        page = spawning.Process(target=be_the_page, args=(link, node_id, opened))
        page.start()
        try:
            run_job(actors, pids, 2.0)
            for _ in range(rounds):
                unwatched.append(run_job(actors, pids, seconds))
                opened.set()
                watched.append(run_job(actors, pids, seconds))
                opened.clear()
        finally:
            page.terminate()
            server.terminate()
    print(f"| {count:,} actors | Calls/s | Agent and server, of the machine's CPU time |\n|---|--:|--:|")
    for name, found in (("Nobody looks", unwatched), ("The page is open", watched)):
        speed, part = map(statistics.median, zip(*found, strict=True))
        print(f"| {name} | {speed:,.0f} | {part:.2%} |")
    losses = sorted(1 - seen[0] / alone[0] for alone, seen in zip(unwatched, watched, strict=True))
    median = statistics.median(losses)
    print(f"\nThe page slows the job by {median:.1%} ({losses[0]:.1%} to {losses[-1]:.1%}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("calls", "dashboard"), default="calls")
    parser.add_argument("--actors", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=10.0, help="of each half of a round")
    arguments = parser.parse_args()
    if arguments.what == "calls":
        time_calls()
    else:
        time_dashboard(arguments.actors, arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
