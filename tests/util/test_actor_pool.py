import os

import pytest

import aliquot
from aliquot.exceptions import ActorDiedError
from aliquot.util import ActorPool
from aliquot.util.queue import Queue

pytestmark = pytest.mark.usefixtures("runtime")


@aliquot.remote(num_cpus=0)
class Runner:
    def run(self, value):
        return value() if callable(value) else value


def run(actor, value):
    return actor.run.remote(value)


@pytest.fixture
def pool():
    return ActorPool([Runner.remote(), Runner.remote()])


def test_map_keeps_the_order_and_uses_every_actor(pool):
    assert list(pool.map(run, range(20))) == list(range(20))
    assert len(set(pool.map(run, [os.getpid] * 4))) == 2


def test_map_unordered_yields_past_a_slow_call(pool):
    gate = Queue()
    results = pool.map_unordered(run, [gate.get, 1, 2])

    assert [next(results), next(results)] == [1, 2]
    gate.put("slow")
    assert list(results) == ["slow"]


def test_map_keeps_other_actors_busy_behind_a_slow_call(pool):
    gate = Queue()

    assert list(pool.map(run, [gate.get, 1, lambda: gate.put(0)])) == [0, 1, None]


def test_a_timeout_loses_nothing(pool):
    gate = Queue()
    pool.submit(run, gate.get)

    with pytest.raises(TimeoutError):
        pool.get_next(timeout=0.01)
    gate.put("late")
    assert pool.get_next() == "late"
    with pytest.raises(StopIteration):
        pool.get_next()


def test_a_failed_call_frees_its_actor():
    pool = ActorPool([Runner.remote()])
    pool.submit(run, lambda: 1 / 0)
    pool.submit(run, "next")

    with pytest.raises(ZeroDivisionError):
        pool.get_next()
    assert pool.get_next() == "next"


def test_a_pushed_actor_takes_the_waiting_calls():
    pool, actor = ActorPool([]), Runner.remote()
    pool.submit(run, 1)
    with pytest.raises(RuntimeError, match="no actors"):
        pool.get_next()

    pool.push(actor)

    with pytest.raises(ValueError, match="already in this pool"):
        pool.push(actor)
    assert pool.get_next() == 1
    assert pool.pop_idle() is actor
    assert not pool.has_free()


def test_a_method_with_several_return_values_gives_their_list(pool):
    def split(actor, value):
        return actor.run.options(num_returns=2).remote(divmod(value, 5))

    assert list(pool.map(split, [7, 13, 4])) == [[1, 2], [2, 3], [0, 4]]
    assert sorted(pool.map_unordered(split, [7, 13])) == [[1, 2], [2, 3]]


def test_a_dead_actor_fails_one_call_and_leaves_the_pool(pool):
    pool.submit(run, lambda: os._exit(1))
    with pytest.raises(ActorDiedError):
        pool.get_next()

    assert list(pool.map(run, range(6))) == list(range(6))
