"""A head and an autoscaler as a user starts them, and the story that every engine must pass."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import yaml

import aliquot

ALIQUOT = [sys.executable, "-m", "aliquot"]
PROGRAM = Path(__file__).with_name("program.py")
PAIR = {"resources": {"CPU": 1, "GPU": 2}, "max_workers": 3}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


class ScaledCluster(ExitStack):
    """The test's own process joins as a driver."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.log = folder / "autoscaler.log"
        host = os.environ.get("ENGINE_HEAD_HOST", "127.0.0.1")
        with socket.create_server((host, 0)) as unused:
            port = unused.getsockname()[1]
        self.address = f"{host}:{port}"
        self.callback(lambda: self.log.exists() and print(self.log.read_text()))
        options = ["--num-cpus=0", "--num-gpus=0", "--include-dashboard=false"]
        command = [*ALIQUOT, "start", "--head", "--block", f"--host={host}", f"--port={port}", *options]
        self.head = self.enter_context(running(*command))
        eventually(self._join)
        self.callback(aliquot.shutdown)

    def _join(self):
        assert self.head.poll() is None
        with suppress(ConnectionError):
            aliquot.init(address=self.address)
        return aliquot.is_initialized()

    def autoscale(self, provider, node_types, environment=None, **settings):
        config = {"address": self.address, "provider": provider, "node_types": node_types}
        (self.folder / "cluster.yaml").write_text(
            yaml.safe_dump({"idle_timeout_s": 0.5, **config, **settings})
        )
        with self.log.open("a") as log:
            options = {"cwd": self.folder, "stderr": log, "env": {**os.environ, **(environment or {})}}
            return self.enter_context(running(*ALIQUOT, "autoscale", "cluster.yaml", **options))

    def instances(self):
        """The autoscaler's nodes that are in the cluster."""
        labels = [node["Labels"] for node in aliquot.nodes() if node["Alive"]]
        return sorted(each["aliquot/instance"] for each in labels if "aliquot/instance" in each)

    def wait_for_log(self, text):
        eventually(lambda: text in self.log.read_text())


def agent_of(instance):
    """The process that the engine started. Its name is random, so it can only be ours."""
    label = json.dumps({"aliquot/instance": instance})[1:-1]
    found = [p for p in psutil.process_iter(["cmdline"]) if label in " ".join(p.info["cmdline"] or ())]
    (agent,) = [process for process in found if process.parent() not in found]
    return agent


def grow_survive_and_shrink(python, count_instances, lose=lambda instance: agent_of(instance).kill()):
    """Three shares of 0.6 need two nodes of two GPUs. `python` is the command that runs a driver."""
    with running(*python, PROGRAM, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        before = _places(program)
        eventually(lambda: count_instances() == 2)

        lost = before[0]["instance"]
        lose(lost)
        eventually(lambda: lost not in {place["instance"] for place in _ask(program)})

        after = _places(program)
        assert all(old == new for old, new in zip(before, after, strict=True) if old["instance"] != lost)
        program.stdin.close()
        assert program.wait() == 0
    eventually(lambda: count_instances() == 0)


def _ask(program):
    print(file=program.stdin, flush=True)
    return json.loads(program.stdout.readline())


def _places(program):
    """Check that each actor has a device to itself, of those that the engine gave its agent."""
    places = _ask(program)
    assert len({(place["instance"], place["gpus"]) for place in places}) == 3
    for place in places:
        given = agent_of(place["instance"]).environ()["CUDA_VISIBLE_DEVICES"].split(",")
        assert len(given) == 2 and place["gpus"] in given
    return places
