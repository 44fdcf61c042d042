"""Remote work that the tests of failure share. Workers import it by name."""

import os
import signal
import subprocess
import sys
import time

import psutil

import aliquot
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support import eventually


@aliquot.remote
def call(function, *args):
    return function(*args)


@aliquot.remote
class Host:
    def __init__(self, prepare=None, *args):
        if prepare is not None:
            prepare(*args)

    def call(self, function, *args):
        return function(*args)


def get(refs):
    """A hang shows as an error of its own, long before the whole test is stopped."""
    return aliquot.get(refs, timeout=40)


def within(group, index=-1):
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index)}


def devices():
    return os.environ["CUDA_VISIBLE_DEVICES"]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def last_words(exit_code):
    print("the weights are corrupt", file=sys.stderr, flush=True)
    os._exit(exit_code)


def attempts(log):
    return log.stat().st_size if log.exists() else 0


def fail_at_first(log, times, failure=die):
    """Return the number of this attempt, once `times` attempts have failed."""
    with open(log, "a") as file:
        file.write(".")
    if attempts(log) <= times:
        failure()
    return attempts(log)


def stay(began):
    began.open()
    time.sleep(100)


def start_stubborn_family():
    """The pids of this process, a child, one in its own session, and an orphan. All ignore SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children = [subprocess.Popen(["sleep", "100"], start_new_session=detached) for detached in (False, True)]
    orphan = subprocess.check_output(
        ["sh", "-c", "sleep 100 >/dev/null 2>&1 & echo $!"], start_new_session=True
    )
    return [os.getpid(), *(child.pid for child in children), int(orphan)]


def wait_until_whole():
    eventually(lambda: aliquot.available_resources() == aliquot.cluster_resources())


def the_agent():
    (agent,) = [child for child in psutil.Process().children() if "aliquot-agent" in child.cmdline()]
    return agent
