"""One node makes everything and is killed. Each test then reads a different kind of loss."""

import asyncio
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import aliquot
from aliquot.cluster_utils import Cluster
from aliquot.exceptions import (
    GetTimeoutError,
    NodeDiedError,
    ObjectLostError,
    ObjectReconstructionFailedError,
    WorkerCrashedError,
)
from tests.support import Gate

LENGTH = 200_000


@aliquot.remote
def filled(value):
    return np.full(LENGTH, value)


@aliquot.remote
def added(*arrays):
    return sum(arrays)


@aliquot.remote
def gathered(refs, *unused):
    return sum(aliquot.get(refs))


@aliquot.remote(num_returns=2)
def pair():
    return np.full(LENGTH, 1), np.full(LENGTH, 2)


@aliquot.remote
def counted():
    for value in range(3):
        yield np.full(LENGTH, value)


@aliquot.remote
def fickle(has_run, then):
    if has_run.is_open():
        return then()
    has_run.open()
    return np.zeros(LENGTH)


@aliquot.remote(num_cpus=0)
class Keeper:
    def make(self):
        return np.zeros(LENGTH)

    def total(self, array):
        return array.sum()

    def keep(self, refs):
        self.refs = refs

    def first(self):
        return aliquot.get(self.refs[0])[0]


@pytest.fixture(scope="module")
def lost(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lost")
    aliquot.shutdown()
    head = {"num_cpus": 0, "resources": {"head": 1}}
    with Cluster(initialize_head=True, connect=True, head_node_args=head) as cluster:
        doomed = cluster.add_node(resources={"doomed": 1, "scarce": 1, "roomy": 1})
        restarting = Keeper.options(
            resources={"roomy": 1}, max_restarts=1, max_task_retries=1, allow_out_of_order_execution=True
        ).remote()
        made = SimpleNamespace(
            of_a_restarting_actor=added.remote(restarting.make.remote(), np.ones(LENGTH)),
            chain=added.remote(
                added.remote(filled.remote(1), aliquot.put(np.full(LENGTH, 2))), np.ones(LENGTH)
            ),
            nested=gathered.remote([filled.remote(1), aliquot.put(np.full(LENGTH, 2)), aliquot.put(4)]),
            awaited=filled.remote(4),
            argument=filled.options(resources={"scarce": 1}).remote(5),
            second=pair.remote()[1],
            item=list(counted.remote())[1],
            small=fickle.remote(Gate(folder / "small"), lambda: None),
            raising=fickle.remote(Gate(folder / "raising"), lambda: 1 / 0),
            uprooted=added.remote(filled.options(max_retries=0).remote(1), [0] * LENGTH),
            homeless=filled.options(resources={"doomed": 1}).remote(6),
            of_an_actor=Keeper.options(resources={"doomed": 0.5}).remote().make.remote(),
            handed_on=filled.remote(7),
        )
        aliquot.wait(list(vars(made).values()), num_returns=len(vars(made)), fetch_local=False)
        made.keeper = Keeper.options(resources={"head": 1}).remote()
        aliquot.get(made.keeper.keep.remote([made.handed_on]))
        del made.handed_on
        started = Gate(folder / "started")
        made.running = aliquot.remote(max_retries=0)(lambda: started.open() or signal.pause()).remote()
        started.wait()

        os.kill(doomed.pid, signal.SIGSTOP)
        with pytest.raises(GetTimeoutError, match="still being copied"):
            aliquot.get(made.awaited, timeout=0.05)
        cluster.remove_node(doomed, allow_graceful=False)
        cluster.add_node(resources={"scarce": 1, "roomy": 1})
        made.node, made.restarting = doomed.node_id, restarting
        yield made


def test_a_chain_runs_again_from_a_freed_result_a_put_and_a_large_argument(lost):
    assert aliquot.get(lost.chain)[0] == 4


def test_a_task_runs_again_with_a_list_of_references_that_the_program_has_dropped(lost):
    assert aliquot.get(lost.nested)[0] == 7


def test_a_remembered_task_does_not_keep_an_actor_that_it_was_given(lost):
    only_one = Keeper.options(resources={"scarce": 1})
    result = gathered.remote([filled.remote(1)], only_one.remote(), aliquot.put([only_one.remote()]))
    assert aliquot.get(result)[0] == 1
    assert aliquot.get(only_one.remote().total.remote(result), timeout=60) == LENGTH


def test_one_of_several_results_and_an_item_of_a_stream_come_back(lost):
    assert [array[0] for array in aliquot.get([lost.second, lost.item], timeout=60)] == [2, 1]


def test_awaiting_a_lost_value_gives_it(lost):
    async def read():
        return await lost.awaited

    assert asyncio.run(read())[0] == 4
    assert aliquot.get(lost.awaited, timeout=0)[0] == 4


def test_a_task_reads_a_lost_argument_that_takes_the_same_resource_to_make(lost):
    consumer = added.options(resources={"scarce": 1}, max_retries=0)
    assert aliquot.get(consumer.remote(lost.argument))[0] == 5


def test_a_value_comes_back_for_a_borrower_after_its_caller_has_dropped_it(lost):
    assert aliquot.get(lost.keeper.first.remote()) == 7


def test_the_second_run_may_give_a_small_value_or_raise(lost):
    assert aliquot.get(lost.small) is None
    with pytest.raises(ZeroDivisionError):
        aliquot.get(lost.raising)


def test_an_actors_result_is_an_error_that_names_the_call_and_the_node(lost):
    with pytest.raises(ObjectLostError, match=rf"Keeper.make .*\({lost.node}\).*actor"):
        aliquot.get(lost.of_an_actor)


def test_a_method_with_retries_runs_again_even_for_a_call_to_the_same_actor(lost):
    assert aliquot.get(lost.restarting.total.remote(lost.of_a_restarting_actor), timeout=60) == LENGTH


def test_a_chain_ends_at_a_task_that_may_not_be_retried(lost):
    with pytest.raises(ObjectReconstructionFailedError, match=r"added .* filled .* max_retries=0"):
        aliquot.get(lost.uprooted)


def test_a_timeout_says_that_the_value_is_being_computed_again(lost):
    aliquot.get(lost.chain)
    with pytest.raises(GetTimeoutError, match="being computed again"):
        aliquot.get(lost.homeless, timeout=0.05)
    assert aliquot.wait([lost.homeless], timeout=0.05)[0] == []


def test_a_task_that_dies_with_its_node_says_so(lost):
    with pytest.raises(NodeDiedError, match="lost with its node") as caught:
        aliquot.get(lost.running)
    assert isinstance(caught.value, WorkerCrashedError)
