"""Work that stays where it is put, for tests that look at it."""

import os
import subprocess
import sys
from contextlib import contextmanager

import aliquot
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support import SMALL_STORE


@aliquot.remote(num_cpus=0)
class Holder:
    def __init__(self, argument=None):
        pass

    def pid(self):
        return os.getpid()

    def hold(self, entered, gate):
        entered.open()
        gate.wait()

    def echo(self, value):
        return value

    def say(self, text):
        print(text, flush=True)

    def get_from(self, other):
        return aliquot.get(other.pid.remote())


@aliquot.remote
def hold(entered, gate):
    entered.open()
    gate.wait()


@aliquot.remote
def echo(value=None):
    return value


def started(**options):
    """An actor that is alive, and its pid."""
    actor = Holder.options(**options).remote()
    return actor, aliquot.get(actor.pid.remote())


def inside(group, bundle=-1):
    return PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)


@contextmanager
def runtime_elsewhere(env=None, **options):
    """The address of a runtime that another process embeds."""
    options["object_store_memory"] = SMALL_STORE
    source = f"import aliquot, sys; print(aliquot.init(**{options})['address'], flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", source], env={**os.environ, **(env or {})}, **pipes
    ) as owner:
        yield owner.stdout.readline().strip()
