"""Measure the time and memory that a task costs with ten thousand in the queue, and with a million."""

import argparse
import contextlib
import statistics
import time

import psutil

import aliquot

SHALLOW = 10_000
SHALLOW_ROUNDS = 9


@aliquot.remote
def echo(value: int) -> int:
    return value


@aliquot.remote(num_cpus=2)
class Plug:
    """Holds every CPU, so that the whole batch is queued before any of it runs."""


def private_bytes() -> int:
    """Of the driver and the agent. Workers come and go, and hold no queue."""
    driver, total = psutil.Process(), 0
    for process in (driver, *driver.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def measure(depth: int) -> tuple[float, float, float]:
    """Microseconds to submit a task, microseconds to run it, and bytes while it waits."""
    plug = Plug.remote()
    aliquot.get(plug.__ray_ready__.remote())
    before, began = private_bytes(), time.perf_counter()
    references = [echo.remote(value) for value in range(depth)]
    submitting = time.perf_counter() - began
    grown, began = private_bytes() - before, time.perf_counter()
    aliquot.kill(plug)
    results = aliquot.get(references)
    draining = time.perf_counter() - began
    assert results == list(range(depth))
    return submitting / depth * 1e6, draining / depth * 1e6, grown / depth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=1_000_000)
    depth = parser.parse_args().depth
    aliquot.init(address="local", num_cpus=2)
    measure(100)
    submitting, draining, sizes = zip(*(measure(SHALLOW) for _ in range(SHALLOW_ROUNDS)), strict=True)
    rows = {  # Later rounds reuse the memory of the first.
        SHALLOW: (statistics.median(submitting), statistics.median(draining), sizes[0]),
        depth: measure(depth),
    }
    print("|    queued | µs to submit | µs to run | bytes |")
    print("| --------: | -----------: | --------: | ----: |")
    for queued, figures in rows.items():
        print("| {:9,} | {:12.1f} | {:9.1f} | {:5.0f} |".format(queued, *figures))


if __name__ == "__main__":
    main()
