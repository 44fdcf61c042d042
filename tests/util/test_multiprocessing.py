import itertools
import operator
import os
import queue
import time

import pytest

from aliquot.exceptions import RayActorError, RayError
from aliquot.util.multiprocessing import Pool, TimeoutError
from tests.support import Gate

pytestmark = pytest.mark.usefixtures("runtime")


def test_the_standard_methods_run_lambdas_in_other_processes():
    with Pool(2) as pool:
        assert pool.map(lambda x: x * x, range(100)) == [x * x for x in range(100)]
        assert pool.starmap(operator.add, [(1, 2), (3, 4)]) == [3, 7]
        assert list(pool.imap(abs, iter([-1, -2, -3]), chunksize=2)) == [1, 2, 3]
        assert sorted(pool.imap_unordered(abs, [-1, -2])) == [1, 2]
        assert pool.apply(int, ("ff",), {"base": 16}) == pool.apply(int, ("ff",), kwargs={"base": 16}) == 255
        assert pool.apply(os.getpid) != os.getpid()


def test_each_process_is_initialised_and_replaced_after_its_tasks():
    with Pool(1, lambda: os.environ.update(SET="yes"), maxtasksperchild=2) as pool:
        seen = pool.map(lambda _: (os.getpid(), os.environ["SET"]), range(4), chunksize=1)

    assert seen[0] == seen[1] != seen[2] == seen[3]
    assert seen[3][1] == "yes"


def test_an_initializer_that_raises_fails_the_pool():
    with pytest.raises(ZeroDivisionError):
        Pool(2, lambda: 1 / 0)


def test_errors_and_deaths_fail_one_call_and_leave_the_pool_working():
    errors = []
    with Pool(1) as pool:
        pool.apply_async(lambda: 1 / 0, error_callback=errors.append).wait()
        with pytest.raises(RayActorError):
            pool.apply(os._exit, (1,))

        assert pool.apply(abs, (-1,)) == 1
    assert isinstance(errors[0], ZeroDivisionError)


def test_join_waits_for_the_work_after_close():
    pool = Pool(2)
    result = pool.map_async(abs, range(-5, 0))
    pool.close()
    pool.join()

    assert result.get(0) == [5, 4, 3, 2, 1]


def test_terminate_fails_running_and_waiting_work():
    pool = Pool(1)
    running, waiting = pool.apply_async(time.sleep, (600,)), pool.map_async(abs, range(9))
    with pytest.raises(TimeoutError):
        running.get(0.05)

    pool.terminate()
    pool.join()

    for result in (running, waiting):
        with pytest.raises(RayError, match="terminated"):
            result.get(0)
    with pytest.raises(ValueError, match="not running"):
        pool.apply(abs, (1,))


def test_processes_can_hold_gpu_shares(idle_gpus):
    with Pool(2, ray_remote_args={"num_gpus": 0.5}) as pool:
        assert set(pool.map(lambda _: os.environ["CUDA_VISIBLE_DEVICES"], range(8))) == {"0"}


def test_imap_reads_an_endless_input_only_a_little_ahead():
    numbers = itertools.count()
    with Pool(1) as pool:
        squares = pool.imap(lambda x: x * x, numbers)
        assert [next(squares) for _ in range(3)] == [0, 1, 4]
        assert pool.apply(abs, (-1,)) == 1
    squares.feeder.join()

    assert next(numbers) <= 3 + 4
    with pytest.raises(RayError, match="terminated"):
        list(squares)


def test_imap_survives_timeouts_errors_and_an_input_that_waits_for_its_results(tmp_path):
    gate, inputs = Gate(tmp_path / "gate"), queue.SimpleQueue()

    def failing_input():
        yield from [int, lambda: 1 / 0, float]
        raise KeyError("input")

    with Pool(2) as pool:
        late = pool.imap(operator.methodcaller("__call__"), [gate.wait, int], chunksize=2)
        with pytest.raises(TimeoutError):
            late.next(timeout=0.01)
        gate.open()
        assert list(late) == [None, 0]

        mixed = pool.imap(operator.methodcaller("__call__"), failing_input(), chunksize=2)
        assert next(mixed) == 0
        with pytest.raises(ZeroDivisionError):
            next(mixed)
        assert next(mixed) == 0.0
        with pytest.raises(KeyError):
            next(mixed)
        assert list(mixed) == []

        inputs.put(3)
        for left in pool.imap_unordered(lambda x: x - 1, iter(inputs.get, 0)):
            inputs.put(left)
        assert left == 0


def test_close_lets_an_unread_imap_run_to_its_end(tmp_path):
    pool = Pool(1)
    pool.imap(lambda name: (tmp_path / str(name)).touch(), range(20))
    pool.close()
    with pytest.raises(ValueError, match="not running"):
        pool.map(abs, [1])
    pool.join()

    assert len(list(tmp_path.iterdir())) == 20
