"""No code of the program's runs inside the runtime's updates, whenever signals or collections come."""

import gc
import random
import signal
import sys
import threading
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import aliquot
from aliquot._client import current
from aliquot._core import Lock
from aliquot.exceptions import TaskCancelledError
from tests.support import Gate, eventually

PACKAGE = str(Path(aliquot.__file__).parent)


@aliquot.remote
def add(value, amount):
    return (aliquot.get(value[0]) if type(value) is list else value) + amount


@aliquot.remote(num_returns=2)
def pair(value):
    return value, [aliquot.put(value)]


@aliquot.remote(num_cpus=0)
class Log:
    def __init__(self):
        self.entries = []

    def append(self, entry):
        self.entries.append(entry)
        return entry

    def take(self):
        entries, self.entries = self.entries, []
        return entries

    def count(self, length):
        yield from range(length)

    def call(self, function, *args):
        return function(*args)


@pytest.fixture(scope="module")
def actors(_module_runtime):
    aliquot.init(num_cpus=2, num_gpus=0, object_store_memory=100_000_000)
    return Log.remote(), Log.remote()


@contextmanager
def handling(number, handler):
    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


class Disturbance:
    """Sends a signal or collects garbage, at random among the points where Python itself would."""

    def __init__(self, seed, helper):
        self.random, self.helper = random.Random(seed).random, helper
        self.is_armed = self.is_reentering = False
        self.interruptions = self.reentries = 0
        self.faults = []

    def attempt(self, action):
        """The action's result, or None if it was interrupted."""
        try:
            self.is_armed = True
            sys.setprofile(self._at_event)
            result = action()
            self.is_armed = False
            return result
        except KeyboardInterrupt:
            self.interruptions += 1
        finally:
            self.is_armed = False
            sys.setprofile(None)

    def insist(self, action):
        while (result := self.attempt(action)) is None:
            pass
        return result

    def interrupt(self, *_):
        self._check_lock()
        if self.is_armed and not self.is_reentering:
            self.is_armed = False
            raise KeyboardInterrupt

    def reenter(self, *_):
        self._check_lock()
        if self.is_reentering:
            return
        self.is_reentering, self.reentries = True, self.reentries + 1
        try:
            assert aliquot.get(self.helper.call.remote(abs, -1), timeout=20) == 1
        except Exception as error:  # From a finalizer, it would go nowhere.
            self.faults.append(error)
        finally:
            self.is_reentering = False

    def _check_lock(self):
        if current.client().lock.is_held():
            self.faults.append("the program's code ran under the lock")

    def _at_event(self, frame, event, _):
        if event not in ("call", "c_return") or not frame.f_code.co_filename.startswith(PACKAGE):
            return
        chance = self.random()
        if chance < 0.01:
            signal.raise_signal(signal.SIGINT)
        elif chance < 0.015:
            signal.raise_signal(signal.SIGUSR1)
        elif chance < 0.02:
            Garbage(self.reenter)
            if gc.isenabled():
                gc.collect(0)


class Garbage:
    def __init__(self, finalizer):
        self.cycle, self.finalizer = self, finalizer

    def __del__(self):
        self.finalizer()


def make_a_call(rng, log, number, expected):
    """Return a reference and its right value."""
    earlier, value = rng.choice(expected)
    match rng.choice(("task", "chained", "nested", "pair", "put", "actor", "actor")):
        case "task":
            return add.remote(number, 1), number + 1
        case "chained":
            return add.remote(earlier, 1), value + 1
        case "nested":
            return add.remote([earlier], 2), value + 2
        case "pair":
            return pair.remote(number)[0], number
        case "put":
            return aliquot.get(aliquot.put([earlier, bytes(200_000)]))[0], value
    return log.append.remote(number), number


@pytest.mark.parametrize("seed", range(3))
def test_every_call_ends_rightly_whenever_interruptions_and_finalizers_come(actors, seed):
    (log, helper), rng = actors, random.Random(seed)
    client, disturbance = current.client(), Disturbance(seed, helper)
    expected, items = [(aliquot.put(0), 0)], []
    stream = helper.count.remote(150)

    with handling(signal.SIGINT, disturbance.interrupt), handling(signal.SIGUSR1, disturbance.reenter):
        for number in range(150):
            if made := disturbance.attempt(lambda number=number: make_a_call(rng, log, number, expected)):
                expected.append(made)
            items.append(disturbance.insist(lambda: next(stream)))
            if number % 3 == 0:
                ref, value = rng.choice(expected)
                assert disturbance.insist(lambda ref=ref: aliquot.get(ref, timeout=20)) == value
            if number % 10 == 0:
                doomed = add.remote(0, 1)
                disturbance.attempt(lambda doomed=doomed: aliquot.cancel(doomed))
                with suppress(TaskCancelledError):
                    assert aliquot.get(doomed, timeout=20) == 1
        gc.collect(1)

    assert disturbance.faults == []
    assert disturbance.interruptions > 10 and disturbance.reentries > 10
    assert aliquot.get([ref for ref, _ in expected], timeout=20) == [value for _, value in expected]
    assert aliquot.get(items) == list(range(150))
    entries = aliquot.get(log.take.remote())
    assert entries == sorted(set(entries))

    def has_let_go():
        with client.lock:
            held = client.references._holds.keys() - {actor._aliquot_ref._id for actor in actors}
            return not held and not client.routes.unfinished_calls()

    expected.clear()
    made = ref = None
    gc.collect()
    eventually(has_let_go)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGRTMAX])
def test_a_handler_that_raises_waits_until_the_runtime_has_finished_an_update(actors, number):
    def give_up(*_):
        raise TimeoutError

    steps = []
    with handling(number, give_up), pytest.raises(TimeoutError):
        with current.client().lock:
            signal.raise_signal(number)
            steps.append("updated")
        steps.append("went on")

    assert steps == ["updated"]


def test_a_handler_can_get_while_its_thread_is_in_get(actors, tmp_path):
    (busy, helper), gate, answers = actors, Gate(tmp_path / "gate"), []

    def save(*_):
        answers.append(aliquot.get(helper.call.remote(abs, -1), timeout=20))
        gate.open()

    with handling(signal.SIGALRM, save):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        aliquot.get(busy.call.remote(gate.wait), timeout=30)

    assert answers == [1]


def test_a_finalizer_of_a_reference_that_the_runtime_drops_can_run_a_task(actors, tmp_path):
    gate, outcomes = Gate(tmp_path / "gate"), []

    def finalize():
        outcomes.append((threading.current_thread().name, aliquot.get([add.remote(n, 1) for n in (1, 2)])))

    weakref.finalize(actors[0].call.remote(gate.wait), finalize)
    gate.open()

    assert eventually(lambda: outcomes) == [("aliquot-io", [2, 3])]


def test_the_collector_is_off_under_the_lock_and_is_left_as_it_was(actors):
    with current.client().lock:
        with Lock():
            pass
        assert not gc.isenabled()

    eventually(gc.isenabled)


def test_waiting_under_the_lock_is_an_error_and_not_a_hang(actors):
    with pytest.raises(RuntimeError, match="inside its own code"), current.client().lock:
        aliquot.get(add.remote(1, 1))
