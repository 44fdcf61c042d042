"""kill -9 of a driver or an agent leaves nothing behind, and nobody waiting."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import aliquot
from aliquot._wire import local
from aliquot.exceptions import RayError, RaySystemError
from aliquot.util import placement_group
from tests.failures.work import (
    Host,
    call,
    devices,
    get,
    start_stubborn_family,
    stay,
    the_agent,
    wait_until_whole,
)
from tests.support import Gate, eventually, is_running

DRIVER = """
import ctypes, os, sys, time
import aliquot
from aliquot.util import placement_group
from tests.failures.work import Host, call, start_stubborn_family

def reach(moment):
    if moment == sys.argv[1]:
        print(flush=True)
        if moment != "starting":
            time.sleep(100)

reach("starting")
if sys.argv[2:]:
    aliquot.init(address=sys.argv[2])
else:
    aliquot.init(num_cpus=2, num_gpus=2, object_store_memory=100_000_000)
kept = aliquot.put(bytes(5_000_000)), placement_group([{"GPU": 1}])
actors = [Host.options(num_gpus=0.5, num_cpus=0, max_restarts=-1).remote() for _ in range(2)]
tasks = [call.options(max_retries=-1).remote(time.sleep, 100) for _ in range(4)]
reach("spawning")
aliquot.get([actor.call.remote(start_stubborn_family) for actor in actors])
actors[0].call.remote(lambda: ctypes.PyDLL(None).sleep(100))  # It keeps the GIL.
reach("busy")
if ctypes.CDLL(None).fork() == 0:  # This child has all the driver's sockets, until its input ends.
    os.read(0, 1)
    os._exit(0)
reach("forked")
time.sleep(100)
"""


@contextlib.contextmanager
def driver_at(moment, mark, *address):
    """Every process that the driver leads to has `mark` in its environment."""
    command = [sys.executable, "-c", DRIVER, moment, *address]
    env = {**os.environ, "TEST_MARK": str(mark), "TMPDIR": str(mark), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"\n"
            yield driver
        finally:
            driver.kill()


def marked(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == str(mark):
                found.append(process)
    return found


@pytest.mark.parametrize("moment", ["starting", "spawning", "busy", "forked"])
def test_a_killed_driver_leaves_no_process_file_or_socket(tmp_path, moment):
    with driver_at(moment, tmp_path) as driver:
        children = eventually(psutil.Process(driver.pid).children)
        forks = [child for child in children if moment == "forked" and DRIVER in child.cmdline()]
        (agent,) = [child for child in children if child not in forks]
        driver.kill()

        eventually(lambda: marked(tmp_path) == forks, seconds=10)

    assert not [address for address in local.find_all() if f"-{agent.pid}-" in address]
    assert os.listdir(tmp_path) == []


def test_a_killed_driver_gives_back_what_it_held_in_a_runtime_that_stays(start, tmp_path):
    start(num_cpus=4, num_gpus=2)
    bystander = Host.remote()
    address = get(bystander.call.remote(os.getenv, "RAY_ADDRESS"))
    with driver_at("busy", tmp_path, address) as driver:
        assert "GPU" not in aliquot.available_resources()
        driver.kill()

    wait_until_whole()
    eventually(lambda: not marked(tmp_path), seconds=10)
    assert get(bystander.call.remote(devices)) == ""


def test_a_killed_agent_fails_every_wait_leaves_no_process_and_allows_another_init(start, tmp_path):
    start(num_gpus=1)
    actor, began = (
        Host.options(num_gpus=1, max_restarts=-1, max_task_retries=-1).remote(),
        Gate(tmp_path / "began"),
    )
    get(actor.call.remote(start_stubborn_family))
    waits = [
        actor.call.remote(stay, began),
        call.options(max_retries=-1).remote(time.sleep, 100),
        call.options(num_gpus=1).remote(devices),
        placement_group([{"GPU": 1}]).ready(),
    ]
    waits.append(call.remote(abs, waits[1]))
    began.wait()
    family = [process.pid for process in the_agent().children(recursive=True)]

    threading.Thread(target=the_agent().kill).start()

    for ref in waits:
        with pytest.raises(RaySystemError, match="agent"):
            get(ref)
    with pytest.raises(RaySystemError, match="agent"):
        get(call.remote(devices))
    eventually(lambda: not any(map(is_running, family)), seconds=10)
    start()
    assert get(call.remote(abs, -1)) == 1


def test_a_stopped_worker_can_still_be_killed_and_gives_up_its_gpu(start):
    start(num_gpus=1)
    actor = Host.options(num_gpus=1).remote()
    os.kill(get(actor.call.remote(os.getpid)), signal.SIGSTOP)
    unanswered = actor.call.remote(devices)

    aliquot.kill(actor)

    with pytest.raises(RayError):
        get(unanswered)
    assert get(call.options(num_gpus=1).remote(devices)) == "0"
