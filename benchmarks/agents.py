"""Joins many real agents to one head, on this machine, and times what the head must do for them all.

    python benchmarks/agents.py [--nodes 100]

Each node claims 1 CPU and 8 logical GPUs. The agents share this machine's cores with the head, so the times
are upper bounds. The head's own CPU time is given beside each.
"""

import argparse
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import psutil

import aliquot
from aliquot.util import placement_group, remove_placement_group

START = [sys.executable, "-m", "aliquot", "start", "--block", "--object-store-memory=20000000"]
STARTING_AT_ONCE = 4
IDLE_SECONDS = 5.0


@aliquot.remote(num_cpus=0, num_gpus=1)
class Resident:
    def __init__(self) -> None:
        self.calls = 0

    def count(self) -> int:
        self.calls += 1
        return self.calls


class Machines(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        self.address, self.agents = f"127.0.0.1:{port}", list[subprocess.Popen[bytes]]()
        self._head_options = ["--head", f"--port={port}", "--num-cpus=0", "--num-gpus=0"]
        journal = self.enter_context(tempfile.TemporaryDirectory())
        self._head_options += ["--include-dashboard=false", f"--journal={journal}"]
        self.start_head()

    def start_head(self) -> None:
        self.head = self._start(*self._head_options)
        _wait_until_up(self.head)

    def join(self, count: int) -> None:
        for _ in range(count):
            self.agents.append(self._start(f"--address={self.address}", "--num-cpus=1", "--num-gpus=8"))
            if len(self.agents) >= STARTING_AT_ONCE:
                _wait_until_up(self.agents[-STARTING_AT_ONCE])
        for agent in self.agents[1 - STARTING_AT_ONCE :]:
            _wait_until_up(agent)

    @contextmanager
    def timing(self, label: str) -> Iterator[None]:
        head, began, used = self.head, time.perf_counter(), self._head_seconds()
        yield
        used = self._head_seconds() - (used if self.head is head else 0)
        print(f"{label:<58}{time.perf_counter() - began:8.2f} s {used:8.2f} s", flush=True)

    def _head_seconds(self) -> float:
        return sum(psutil.Process(self.head.pid).cpu_times()[:2]) if self.head.poll() is None else 0.0

    def _start(self, *options: str) -> "subprocess.Popen[bytes]":
        process = self.enter_context(subprocess.Popen([*START, *options], stdout=subprocess.PIPE))
        self.callback(process.send_signal, signal.SIGINT)
        return process


def _wait_until_up(process: "subprocess.Popen[bytes]") -> None:
    if not (process.stdout and process.stdout.readline()):
        raise SystemExit("An agent did not start. Its error is above.")


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.01)


def reserve_and_release(bundles: int) -> None:
    group = placement_group([{"GPU": 1}] * bundles, "STRICT_SPREAD")
    aliquot.get(group.ready())
    remove_placement_group(group)


def megabytes(process: "subprocess.Popen[bytes]") -> float:
    return psutil.Process(process.pid).memory_full_info().pss / 1e6


def measure(machines: Machines, count: int) -> None:
    print(f"{f'{count} nodes':<58}{'wall':>10} {'head CPU':>10}")
    with machines.timing("All start and join"):
        machines.join(count)
    aliquot.init(address=machines.address)
    assert aliquot.cluster_resources()["GPU"] == 8 * count
    with machines.timing("Idle"):
        time.sleep(IDLE_SECONDS)
    with machines.timing("A group with a bundle on every node, 10 times"):
        for _ in range(10):
            reserve_and_release(count)
    with machines.timing("An actor starts on every node"):
        group = placement_group([{"GPU": 1}] * count, "STRICT_SPREAD")
        actors = [Resident.options(placement_group=group).remote() for _ in range(count)]
        aliquot.get([actor.count.remote() for actor in actors])
    with machines.timing("A call to each of them, 100 times"):
        for _ in range(100):
            aliquot.get([actor.count.remote() for actor in actors])
    memory = (
        f"The head takes {megabytes(machines.head):.0f} MB, and an agent {megabytes(machines.agents[0]):.0f}."
    )

    machines.head.kill()
    machines.head.wait()
    with machines.timing("A killed head starts again, and grants on every node"):
        with machines.timing("  of which until it listens"):
            machines.start_head()
        reserve_and_release(count)
    assert aliquot.get([actor.count.remote() for actor in actors]) == [102] * count

    remove_placement_group(group)
    with machines.timing("One node is drained"):
        machines.agents[-1].terminate()
        wait_until(lambda: aliquot.cluster_resources().get("GPU", 0) == 8 * (count - 1))
    print(memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nodes", type=int, default=100)
    count = parser.parse_args().nodes
    os.environ |= {
        "ALIQUOT_TOKEN": secrets.token_hex(32),
        "CUDA_VISIBLE_DEVICES": "100,101,102,103,104,105,106,107",
    }
    with Machines() as machines:
        try:
            measure(machines, count)
        finally:
            aliquot.shutdown()


if __name__ == "__main__":
    main()
