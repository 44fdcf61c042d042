"""Too little memory, work that can never start, and queues that never drain."""

import os
import threading
import time
import tracemalloc

import pytest

import aliquot
from aliquot.exceptions import OutOfMemoryError
from aliquot.util import placement_group
from tests.failures.work import Host, attempts, call, devices, fail_at_first, get, stay
from tests.support import Gate, eventually


@pytest.fixture
def stderr(capsys):
    """Returns all that was printed so far."""
    printed = []
    return lambda: printed.append(capsys.readouterr().err) or "".join(printed)


@pytest.fixture
def little_memory(start, monkeypatch):
    monkeypatch.setenv("ALIQUOT_MEMORY_LIMIT", "250000000")
    start(num_cpus=4)


def hoard(gate=None):
    hoarded = b"x" * 300_000_000
    gate.wait() if gate else time.sleep(100)
    return len(hoarded)


def test_the_newest_retriable_task_is_ended_when_memory_runs_short(little_memory, stderr, tmp_path):
    began, done, log = Gate(tmp_path / "began"), Gate(tmp_path / "done"), tmp_path / "attempts"
    older = call.remote(lambda: began.open() or done.wait() or os.getpid())
    began.wait()
    actor = Host.remote()
    pid = get(actor.call.remote(os.getpid))

    assert get(call.options(name="greedy").remote(fail_at_first, log, 1, hoard)) == 2

    done.open()
    assert get(older) and get(actor.call.remote(os.getpid)) == pid
    assert stderr().count("Out of memory") == 1
    assert "ended greedy" in stderr()


@pytest.mark.slow
def test_work_that_never_has_enough_memory_says_so(little_memory, tmp_path):
    with pytest.raises(OutOfMemoryError, match=r"using .* GiB"):
        get(call.options(max_retries=1).remote(fail_at_first, tmp_path / "attempts", 100, hoard))
    assert attempts(tmp_path / "attempts") == 2
    with pytest.raises(OutOfMemoryError, match="Host"):
        get(Host.remote().call.remote(hoard))

    assert get(call.remote(abs, -1)) == 1


def test_work_that_can_never_start_warns_once_and_work_that_waits_its_turn_does_not(start, stderr, tmp_path):
    def wait_for_child(name, **options):
        aliquot.get(call.options(name=name, **options).remote(devices))

    start(num_cpus=8, num_gpus=1, resources={"licence": 2, "disk": 1})
    gate, began = Gate(tmp_path / "both"), [Gate(tmp_path / name) for name in "abc"]
    licensed, on_disk = {"resources": {"licence": 1}}, {"resources": {"disk": 1}}

    def rival(own):
        own.open()
        gate.wait()
        wait_for_child("cousin", **licensed)

    kept = [call.options(**licensed).remote(rival, own) for own in began[:2]]
    kept += [call.options(**on_disk).remote(stay, began[2])]
    for each in began:
        each.wait()
    gate.open()
    kept += [call.options(name="patient", **on_disk).remote(devices)]
    kept += [call.options(name="huge", num_gpus=2).remote(devices) for _ in range(50)]
    kept += [Host.options(resources={"TPU": 1}).remote(), placement_group([{"CPU": 9}], name="wide")]
    kept += [call.options(name="parent", num_gpus=1).remote(lambda: wait_for_child("child", num_gpus=1))]

    expected = {
        "task huge": "no node has more than 1 GPU",
        "actor Host": "no node has any 'TPU'",
        "placement group wide": "no node has more than 8 CPU",
        "task child": "its own blocked ancestor",
        "task cousin": "other work that is blocked in the same way",
    }
    eventually(lambda: all(f"The {what} cannot start" in stderr() for what in expected))

    for what, why in expected.items():
        lines = [line for line in stderr().splitlines() if f"The {what} cannot start" in line]
        assert len(lines) == (2 if what == "task cousin" else 1) and why in lines[0]
    assert "patient" not in stderr()


def test_an_endless_stream_of_tasks_does_not_starve_another_caller_with_the_same_needs(start):
    start(num_cpus=1)
    caller, stop = Host.remote(), threading.Event()

    def flood():
        pending = []
        while not stop.is_set():
            pending += [call.remote(time.sleep, 0.002) for _ in range(100 - len(pending))]
            pending = aliquot.wait(pending, num_returns=10)[1]

    flooder = threading.Thread(target=flood)
    flooder.start()
    try:
        for _ in range(3):
            assert get(caller.call.remote(lambda: aliquot.get(call.remote(abs, -1)))) == 1
    finally:
        stop.set()
        flooder.join()


def test_a_queued_task_takes_under_a_kilobyte(start):
    start(num_cpus=0)
    waiting = aliquot.remote(lambda number: number)
    waiting.remote(0)

    tracemalloc.start()
    try:
        refs = [waiting.remote(number) for number in range(20_000)]
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert size / len(refs) < 1000


@pytest.mark.slow
def test_a_flood_of_output_that_is_not_utf8_stops_no_call(start, capsys):
    start()

    assert get(call.remote(lambda: sum(os.write(2, b"\xff" * 999 + b"\n") for _ in range(3000)))) == 3_000_000
    assert get(call.remote(lambda: print("y" * 3_000_000))) is None
    assert get(call.remote(abs, -1)) == 1
    aliquot.shutdown()  # Prints arrive by then.
    assert capsys.readouterr().err.count("\n") == 3000
