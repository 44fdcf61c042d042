"""Make one runtime of a Slurm allocation's nodes, for `aliquot run`."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import aliquot
from aliquot._node.machine.limits import is_slurm_task
from aliquot._node.machine.linux import die_with_parent
from aliquot._wire.addresses import join_address
from aliquot.autoscaler._providers import THIS_ALIQUOT, ProviderError, inheritable
from aliquot.autoscaler._providers.slurm import slurm

_START_SECONDS = 300.0
_STOP_SECONDS = 10.0


@contextmanager
def span_allocation() -> Iterator[dict[str, str]]:
    """Start a head here and an agent on each other node, and yield the variables that lead a driver to them.

    Yield nothing where there is nothing to span. Each agent takes the CPUs and GPUs that Slurm gives it.
    """
    if not _has_other_nodes(os.environ):
        if kind := _gpu_sharing(os.environ):
            print(
                f"Warning: this job has part of a GPU (--gres={kind}), and other jobs may use the rest. "
                "num_gpus=1 means all of this job's part.",
                file=sys.stderr,
            )
        yield {}
        return
    here = os.environ.get("SLURMD_NODENAME")  # Unset on a login node, where salloc's shell may run.
    try:
        others = {name: host for name, host in _allocated_nodes().items() if name != here}
        gpus = _allocated_gpus()
    except ProviderError as error:
        raise SystemExit(f"Error: Slurm did not list this job's nodes: {error}") from None
    host, port = _address_towards(next(iter(others.values())))
    address = join_address(host, port)
    started = [_start_head(host, port, offers_resources=here is not None)]
    try:
        _wait_for_nodes(address, 1, started)
        started += [_start_agent(address, node, gpus.get(node, 0)) for node in others]
        _wait_for_nodes(address, 1 + len(others), started)
        yield {"ALIQUOT_ADDRESS": address}
    finally:
        _stop(started)


def _has_other_nodes(environ: Mapping[str, str]) -> bool:
    if environ.get("ALIQUOT_ADDRESS") or environ.get("RAY_ADDRESS"):
        return False
    if "SLURM_JOB_NODELIST" not in environ:
        return False  # No job, or a container that was given only the job's id.
    if is_slurm_task(environ):
        return False  # One task of `srun aliquot run`, which has only its own share.
    return int(environ.get("SLURM_JOB_NUM_NODES", 1)) > 1 or "SLURMD_NODENAME" not in environ


def _gpu_sharing(environ: Mapping[str, str]) -> str | None:
    """How Slurm shares this job's GPU with other jobs, if it does."""
    if "SLURM_SHARDS_ON_NODE" in environ:
        return "shard"
    return "mps" if {"SLURM_JOB_ID", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"} <= environ.keys() else None


def _allocated_nodes() -> dict[str, str]:
    """Each node's name and network address."""
    table = slurm("sinfo", "-ahN", f"--nodes={os.environ['SLURM_JOB_NODELIST']}", "--format=%N %o")
    return dict(line.split() for line in table.splitlines())


def _allocated_gpus() -> dict[str, int]:
    details = slurm("scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"])
    if shared := re.search(r"^ +Nodes=.* GRES=(?:\S*,)?(shard|mps)\b", details, re.MULTILINE):
        raise SystemExit(
            f"Error: this job has parts of GPUs (--gres={shared[1]}), and aliquot spans only whole ones. "
            "Ask for --gres=gpu:N, and divide them with num_gpus=0.5. Or use `srun aliquot run`, which "
            "starts one runtime for each task."
        )
    return {
        node: sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)\(", gres)))
        for nodes, gres in re.findall(r"^ +Nodes=(\S+) .*GRES=(\S*)", details, re.MULTILINE)
        for node in slurm("scontrol", "show", "hostnames", nodes).split()
    }


def _address_towards(host: str) -> tuple[str, int]:
    """Our address on the network that leads to `host`, and a free port. Our host name may mean loopback."""
    family, *_, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route, socket.socket(family) as listener:
        route.connect(target)  # This only looks the route up; nothing is sent.
        listener.bind((route.getsockname()[0], 0))
        return listener.getsockname()[:2]


def _start_head(host: str, port: int, offers_resources: bool) -> subprocess.Popen[bytes]:
    options = [] if offers_resources else ["--num-cpus=0", "--num-gpus=0", "--memory=0"]
    options.append("--include-dashboard=false")  # This runtime is one program's, like that of a bare init().
    return _start(
        [*THIS_ALIQUOT, "start", "--block", "--head", f"--host={host}", f"--port={port}", *options],
        os.environ,
    )


def _start_agent(address: str, node: str, gpus: int) -> subprocess.Popen[bytes]:
    """A step per node, with its own --gpus, is the one form that gets all GPUs however the job asked."""
    step = [f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--whole", "--overlap"]
    step += [
        f"--gpus={gpus}" if gpus else "--gres=none",
        "--job-name=aliquot",
        "--export=ALL",
        "--mpi=none",
        "--quiet",
    ]
    # srun must not see the job's per-task settings, which it would apply to the agent.
    environ = {k: v for k, v in inheritable(os.environ).items() if not k.startswith("SRUN_")}
    environ |= {k: v for k, v in os.environ.items() if k == "SLURM_JOB_ID" or k.startswith("SLURM_MEM_PER_")}
    return _start(["srun", *step, *THIS_ALIQUOT, "start", "--block", f"--address={address}"], environ)


def _start(command: list[str], environ: Mapping[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the program.
        preexec_fn=lambda: die_with_parent(signal.SIGTERM),
    )


def _stop(started: list[subprocess.Popen[bytes]]) -> None:
    """The agents end with the head, and each srun with its agent."""
    started[0].send_signal(signal.SIGINT)
    for process in started:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        process.terminate()


def _wait_for_nodes(address: str, count: int, started: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while (joined := _count_nodes(address)) < count:
        if any(process.poll() is not None for process in started) or time.monotonic() > deadline:
            raise SystemExit(
                f"Error: only {joined} of this job's nodes joined the runtime at {address}. "
                f"An agent's own error, if any, is above. Each node needs this Python and the token file."
            )
        time.sleep(0.1)


def _count_nodes(address: str) -> int:
    try:
        aliquot.init(address=address)
    except ConnectionError:
        return 0
    try:
        return sum(node["Alive"] for node in aliquot.nodes())
    finally:
        aliquot.shutdown()
