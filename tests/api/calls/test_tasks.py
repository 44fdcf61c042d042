import os
import threading
import time

import numpy as np
import pytest

import aliquot
from aliquot.exceptions import GetTimeoutError, RayTaskError
from tests.support import Gate, eventually, is_running

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote
def echo(value=None):
    return value


@aliquot.remote
def call(function, *args, **kwargs):
    return function(*args, **kwargs)


def test_a_batch_returns_each_result_in_its_place():
    assert aliquot.get([echo.remote(i) for i in range(5000)]) == list(range(5000))


@pytest.mark.parametrize(
    "value",
    [None, True, 2**63, -0.0, "\ud800", b"", (1, [2, (3,)]), bytearray(b"a"), {1: {2}}, "x" * 200_000],
)
def test_a_value_comes_back_with_its_type(value):
    for back in aliquot.get([echo.remote(value), echo.remote(value=value), aliquot.put(value)]):
        assert (type(back), repr(back)) == (type(value), repr(value))


def test_two_arguments_that_are_one_object_stay_one():
    shared = []
    assert aliquot.get(call.remote(lambda a, b: a is b, shared, b=shared))


def test_a_reference_argument_arrives_as_its_value_and_a_nested_one_does_not():
    ref = echo.remote(7)
    seen = call.remote(lambda a, nested, b: (a, aliquot.get(nested[0]), b), ref, [ref], b=ref)
    assert aliquot.get(seen) == (7, 7, 7)


def test_arguments_are_captured_when_remote_returns(tmp_path):
    gate, array = Gate(tmp_path / "gate"), np.zeros(100_000)
    total = call.remote(lambda _, values: values.sum(), call.remote(gate.wait), array)
    array += 1
    gate.open()
    assert aliquot.get(total) == 0


def test_a_call_proceeds_with_no_further_call_to_the_api(tmp_path):
    gates = [Gate(tmp_path / str(i)) for i in range(20)]
    for gate in gates:
        call.remote(gate.open)
    eventually(lambda: all(gate.is_open() for gate in gates))


def test_an_exception_has_its_own_type_and_the_remote_traceback():
    def divide_by_zero():
        return 1 / 0

    with pytest.raises(ZeroDivisionError, match="in divide_by_zero") as caught:
        aliquot.get(call.remote(divide_by_zero))
    assert isinstance(caught.value, RayTaskError)


def test_an_error_runs_down_a_chain_deeper_than_the_stack(tmp_path):
    gate = Gate(tmp_path / "gate")
    ref = call.remote(lambda: (gate.wait(), int("x")))
    for _ in range(5000):
        ref = echo.remote(ref)
    gate.open()
    with pytest.raises(ValueError, match="invalid literal"):
        aliquot.get(ref)


def test_get_raises_the_first_error_without_waiting_for_the_rest(tmp_path):
    gate = Gate(tmp_path / "gate")
    with pytest.raises(ValueError, match="invalid literal"):
        aliquot.get([call.remote(gate.wait), call.remote(int, "x")])
    gate.open()


def test_get_times_out_and_the_value_still_arrives(tmp_path):
    gate = Gate(tmp_path / "gate")
    ref = call.remote(gate.wait)
    for timeout in (0, 0.01):
        with pytest.raises(GetTimeoutError):
            aliquot.get(ref, timeout=timeout)
    gate.open()
    assert aliquot.get(ref) is None


def test_wait_keeps_the_order_and_returns_no_more_than_asked(tmp_path):
    gate = Gate(tmp_path / "gate")
    slow, quick = call.remote(gate.wait), [aliquot.put(i) for i in range(3)]
    assert aliquot.wait([slow, *quick], num_returns=2) == (quick[:2], [slow, quick[2]])
    assert aliquot.wait([slow, *quick], num_returns=4, timeout=0.01) == (quick, [slow])
    gate.open()
    assert aliquot.wait([slow]) == ([slow], [])


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda ref: aliquot.wait(ref), TypeError, "a list of references"),
        (lambda ref: aliquot.wait([ref, ref]), ValueError, "twice"),
        (lambda ref: aliquot.wait([ref], num_returns=2), ValueError, "num_returns is 2"),
        (lambda ref: aliquot.get([ref, 3]), TypeError, "item 1 is int"),
        (lambda ref: aliquot.get(3), ValueError, "not int"),
        (lambda ref: aliquot.put(ref), TypeError, "passed as it is"),
        (lambda ref: echo(1), TypeError, r"echo\.remote"),
        (lambda ref: echo.remote(1, 2), TypeError, "too many positional"),
        (lambda ref: echo.options(num_gpu=1), ValueError, "num_gpus"),
        (lambda ref: echo.remote(threading.Lock()), TypeError, "lock"),
    ],
)
def test_a_misuse_is_refused_with_its_cause(misuse, error, text):
    with pytest.raises(error, match=text):
        misuse(aliquot.put(1))


def test_num_returns_gives_a_reference_for_each_value():
    small, large = call.options(num_returns=2).remote(lambda: (1, np.ones(100_000)))
    assert (aliquot.get(small), aliquot.get(large).sum()) == (1, 100_000)
    assert call.options(num_returns=0).remote(int) is None
    for ref in call.options(num_returns=3).remote(lambda: (1, 2)):
        with pytest.raises(ValueError, match="num_returns=3, but it returned 2"):
            aliquot.get(ref)


def test_max_calls_replaces_the_worker():
    pid = aliquot.remote(max_calls=2)(os.getpid)
    pids = aliquot.get([pid.remote() for _ in range(12)])
    assert max(map(pids.count, pids)) <= 2


def test_a_gpu_task_has_a_process_of_its_own_unless_max_calls_is_0():
    fresh = aliquot.get(call.options(num_gpus=1).remote(os.getpid))
    eventually(lambda: not is_running(fresh))
    kept = call.options(num_gpus=1, max_calls=0)
    assert aliquot.get(kept.remote(os.getpid)) == aliquot.get(kept.remote(os.getpid))


def test_a_kept_gpu_worker_counts_as_available_and_ends_when_its_share_is_needed():
    kept = aliquot.get(call.options(num_gpus=0.5, max_calls=0).remote(os.getpid))
    eventually(lambda: aliquot.available_resources()["GPU"] == 4)
    assert is_running(kept)
    assert not aliquot.get(call.options(num_gpus=4).remote(is_running, kept))


def test_more_functions_than_a_connection_remembers():
    refs = [echo.options(name=f"call {i}").remote(i) for i in range(3000)]
    assert aliquot.get(refs) == list(range(3000))


def test_short_tasks_do_not_wait_behind_a_long_one(tmp_path):
    gate = Gate(tmp_path / "gate")
    work = aliquot.remote(lambda long: gate.wait() if long else None)
    aliquot.get([work.remote(False) for _ in range(3000)])  # Teaches the caller to pipeline.
    refs = [work.remote(i == 50) for i in range(1000)]
    long = refs.pop(50)
    assert aliquot.get(refs, timeout=30) == [None] * 999
    gate.open()
    aliquot.get(long)


def test_no_task_runs_twice_while_leases_are_taken_back(tmp_path):
    @aliquot.remote
    def mark(i):
        os.close(os.open(tmp_path / str(i), os.O_CREAT | os.O_EXCL))
        time.sleep(0.02 * (i % 400 == 399))

    aliquot.get([mark.remote(i) for i in range(4000)])
    assert len(os.listdir(tmp_path)) == 4000


def test_a_stream_of_short_tasks_does_not_starve_a_large_one():
    stop = threading.Event()

    def flood():
        while not stop.is_set():
            aliquot.get([echo.remote(i) for i in range(2000)])

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        assert aliquot.get(echo.options(num_cpus=4).remote("ran"), timeout=30) == "ran"
    finally:
        stop.set()
        thread.join()


def test_a_finished_tasks_cpu_shows_as_available_at_once():
    eventually(lambda: aliquot.available_resources()["CPU"] == 4)
    aliquot.get(echo.remote())
    assert aliquot.available_resources()["CPU"] == 4


@pytest.mark.slow
def test_a_call_that_takes_longer_to_arrive_than_an_idle_lease_lasts_still_runs():
    refs = [aliquot.put(bytes(90_000))] * 2500
    aliquot.get(call.remote(len, ()))

    assert aliquot.get(call.remote(lambda *parts: sum(map(len, parts)), *refs)) == 90_000 * 2500


@pytest.mark.slow
def test_a_flood_of_short_tasks_that_ask_for_nothing_does_not_start_a_process_for_each():
    def nap():
        time.sleep(0.002)
        return os.getpid()

    free = aliquot.remote(num_cpus=0)(nap)

    assert len(set(aliquot.get([free.remote() for _ in range(5000)]))) < 40 + os.cpu_count()


def test_tasks_that_ask_for_nothing_all_run_at_once_even_behind_short_ones(tmp_path):
    def meet(rank, size):
        (tmp_path / str(rank)).touch()
        return eventually(lambda: len(os.listdir(tmp_path)) == size)

    free, size = call.options(num_cpus=0), 16
    aliquot.get([free.remote(abs, n) for n in range(100)])
    short = [free.remote(abs, n) for n in range(100)]

    assert aliquot.get([*short, *(free.remote(meet, rank, size) for rank in range(size))])[-1]


@pytest.mark.parametrize("option", [{"timeout": "1"}, {"num_returns": None}, {"num_returns": 1.0}])
def test_wait_names_an_argument_of_the_wrong_type(tmp_path, option):
    gate = Gate(tmp_path / "gate")
    with pytest.raises(ValueError, match=next(iter(option))):
        aliquot.wait([call.remote(gate.wait)], **option)
    gate.open()
