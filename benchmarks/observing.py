"""What being observable costs a batch of calls, with nobody watching and with `aliquot status --watch`.

Unwatched, a call costs one record on its worker's board. That cannot be switched off, so it is timed by
itself, and set against the whole call's CPU time and against the time between two calls of a batch.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

import aliquot
from aliquot._core import BOARD_SIZE, Board
from aliquot.util import state

BATCH = 1000
SECONDS = 2.0
ROUNDS = 3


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


def main() -> None:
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


if __name__ == "__main__":
    main()
