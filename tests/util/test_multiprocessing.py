import operator
import os
import time

import pytest

from aliquot.exceptions import RayActorError
from aliquot.util.multiprocessing import Pool, TimeoutError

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


def test_terminate_stops_running_work():
    pool = Pool(1)
    with pytest.raises(TimeoutError):
        pool.apply_async(time.sleep, (600,)).get(0.05)

    pool.terminate()
    pool.join()

    with pytest.raises(ValueError, match="not running"):
        pool.apply(abs, (1,))


def test_processes_can_hold_gpu_shares(idle_gpus):
    with Pool(2, ray_remote_args={"num_gpus": 0.5}) as pool:
        assert set(pool.map(lambda _: os.environ["CUDA_VISIBLE_DEVICES"], range(8))) == {"0"}
