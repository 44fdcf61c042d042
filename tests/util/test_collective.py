import os
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

import aliquot
from aliquot.exceptions import RayActorError
from aliquot.util import collective
from aliquot.util.worker_group import WorkerGroup
from tests.support import SMALL_STORE, eventually

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")


@aliquot.remote(num_cpus=0, num_gpus=0.25, runtime_env={"env_vars": {"GLOO_SOCKET_IFNAME": "lo"}})
class Rank:
    def run(self, function, rank):
        return function(rank)


@pytest.fixture(scope="module")
def ranks():
    aliquot.init(num_cpus=2, num_gpus=1, preload=["torch"], object_store_memory=SMALL_STORE)
    actors = [Rank.remote(), Rank.remote()]
    collective.create_collective_group(actors, 2, [0, 1], backend="gloo")
    yield actors
    aliquot.shutdown()


def on_each(ranks, function):
    return aliquot.get([actor.run.remote(function, rank) for rank, actor in enumerate(ranks)])


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda mine: collective.allreduce(mine), [5, 5]),
        (lambda mine: collective.allreduce(mine, op=collective.ReduceOp.PRODUCT), [6, 6]),
        (lambda mine: collective.reduce(mine, dst_rank=1), [2, 5]),
        (lambda mine: collective.broadcast(mine, src_rank=1), [3, 3]),
        (lambda mine: collective.reducescatter(mine, [mine * 1, mine * 10]), [5, 50]),
        (lambda mine: collective.allgather([np.zeros(1), mine], mine * 2), [6, 6]),
        (
            lambda mine: collective.recv(mine, 0) if collective.get_rank() else collective.send(mine, 1),
            [2, 2],
        ),
        (lambda mine: collective.barrier(), [2, 3]),
    ],
)
def test_an_operation_works_in_place(ranks, operation, expected):
    def apply(rank):
        mine = np.array([rank + 2.0])
        operation(mine)
        return mine.item()

    assert on_each(ranks, apply) == expected


def test_a_second_group_has_its_own_ranks_and_its_name_can_be_used_again(ranks):
    def reversed_broadcast(rank):
        import torch

        collective.init_collective_group(2, 1 - rank, "gloo", "reversed")
        tensor = torch.tensor([rank])
        collective.broadcast(tensor, 0, "reversed")
        collective.barrier("reversed")
        collective.destroy_collective_group("reversed")
        return tensor.item(), collective.get_rank("reversed"), torch.distributed.is_initialized()

    for _ in range(2):
        assert on_each(ranks, reversed_broadcast) == [(1, -1, False)] * 2


def test_two_processes_with_one_rank_fail_instead_of_waiting(ranks):
    with pytest.raises(ValueError, match="Two processes joined as rank 1"):
        on_each(ranks, lambda rank: collective.init_collective_group(2, 1, "gloo", "clash"))


def test_an_actor_that_cannot_join_fails_the_group_and_leaves_the_others_free(ranks):
    dead, dying = (Rank.options(num_gpus=0).remote() for _ in range(2))
    aliquot.kill(dead)
    aliquot.get(dying.run.remote(lambda _: setattr(collective, "_shared_store", lambda *_: os._exit(1)), 0))

    for other, error in [(dead, RayActorError), (dying, RayActorError), (ranks[0], ValueError)]:
        with pytest.raises(error):
            collective.create_collective_group([ranks[0], other], 2, [0, 1], "gloo", "doomed")
        assert on_each(ranks, lambda _: collective.is_group_initialized("doomed")) == [False, False]


def test_a_rank_that_dies_while_it_waits_fails_the_others_with_the_cause(ranks):
    def join(rank):
        collective.init_collective_group(3, rank, "gloo", "early")

    def arrived():
        rendezvous = aliquot.get_actor("aliquot.collective:early")
        return aliquot.get(rendezvous.__ray_call__.remote(lambda self: len(self._arrived)))

    victim = Rank.options(num_gpus=0).remote()
    waiting = [ranks[0].run.remote(join, 0), victim.run.remote(join, 1)]
    eventually(lambda: "aliquot.collective:early" in aliquot.util.list_named_actors() and arrived() == 2)
    aliquot.kill(victim)

    with pytest.raises(RuntimeError, match=r"Rank 1 died before the others had joined.*kill"):
        aliquot.get(waiting[0])


def test_a_result_is_never_written_into_a_shared_object(ranks):
    with pytest.raises(ValueError, match="read-only"):
        on_each(ranks, lambda rank: collective.allreduce(aliquot.get(aliquot.put(np.zeros(100_000)))))


def test_under_nccl_every_rank_is_told_that_two_share_a_gpu(ranks):
    def join(rank):
        with (
            mock.patch.object(collective, "nccl_available", lambda: True),
            pytest.raises(ValueError, match=r"The ranks 0 and 1 of .* 'halves' share GPU 0 .* 'gloo'"),
        ):
            collective.init_collective_group(2, rank, "nccl", "halves")
        return collective.is_group_initialized("halves")

    assert on_each(ranks, join) == [False, False]


def test_a_worker_group_on_one_gpu_is_refused_nccl_but_not_gloo(ranks):
    class Joiner:
        def join(self, backend):
            import torch.distributed

            try:
                torch.distributed.init_process_group(backend)
            except ValueError as error:
                return str(error)
            return torch.distributed.get_world_size()

    group = aliquot.util.placement_group([{"GPU": 0.25}] * 2, "STRICT_PACK")
    env = {"env_vars": {"GLOO_SOCKET_IFNAME": "lo"}}
    with WorkerGroup(Joiner, group, num_cpus=0, num_gpus=0.25, runtime_env=env) as workers:
        for refusal in workers.call("join", "cpu:gloo,cuda:nccl"):
            assert refusal.startswith("The ranks 0 and 1 of this worker group share GPU 0")
        assert workers.call("join", "gloo") == [2, 2]
