"""The driver never imports torch here, which would cost seconds. Checks run in the actors."""

import os
import sys
from importlib.util import find_spec
from unittest import mock

import pytest

import aliquot
from aliquot._wire.payloads import inline_size
from aliquot._worker import tensor_transport
from aliquot.dag import InputNode
from aliquot.exceptions import ActorDiedError, ObjectLostError
from aliquot.experimental import wait_tensor_freed
from aliquot.experimental.collective import (
    create_collective_group,
    destroy_collective_group,
    get_collective_groups,
)
from tests.support import SMALL_STORE, Gate

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")


@aliquot.remote(num_cpus=0, runtime_env={"env_vars": {"GLOO_SOCKET_IFNAME": "lo"}})
class Rank:
    def __init__(self):
        import torch

        self.torch, self.weights = torch, torch.arange(4.0)

    def run(self, function, *values):
        return function(self, *values)

    @aliquot.method(tensor_transport="GLOO")
    def send(self, function, *values):
        return function(self, *values)


@pytest.fixture(scope="module")
def _ranks():
    aliquot.shutdown()
    aliquot.init(num_cpus=2, preload=["torch"], object_store_memory=SMALL_STORE)
    actors = [Rank.remote() for _ in range(3)]
    create_collective_group(actors[:2], "gloo", "pair")
    yield actors
    aliquot.shutdown()


@pytest.fixture
def ranks(_ranks):
    """The first two are in a group."""
    aliquot.get(_ranks[0].run.remote(lambda self: setattr(self, "weights", self.torch.arange(4.0))))
    return _ranks


def weights(self, *_):
    return self.weights


def as_list(self, tensor):
    return tensor.tolist()


def note_what_is_received(self):
    """`self.received` gets an entry for each later transfer through torch.distributed."""
    receive = tensor_transport.Membership.receive
    received = self.received = []
    tensor_transport.Membership.receive = lambda *args: [received.append(1), receive(*args)][1]


def test_a_large_tensor_reaches_another_member_without_the_store(ranks):
    def receive(self, got):
        return len(got), int(got[-1]), len(self.received)

    aliquot.get(ranks[1].run.remote(note_what_is_received))
    large = ranks[0].send.remote(lambda self: self.torch.full((1 << 20,), 7))

    assert aliquot.get(ranks[1].run.remote(receive, large)) == (1 << 20, 7, 1)
    assert inline_size(large._payload) in range(1, 2000)


@pytest.mark.parametrize("reader", [0, 1, 2], ids=["the sender", "a member", "an outsider"])
def test_tensors_of_every_kind_arrive_in_their_places(ranks, reader):
    def make(self):
        torch = self.torch
        torch.manual_seed(0)
        grid = torch.arange(6).reshape(2, 3)
        odd = [grid.T, grid[:, 1:2][1], torch.tensor(2.5), torch.empty(0, 3), torch.tensor([True, False])]
        odd += [torch.ones(3, dtype=torch.bfloat16), torch.tensor([1 + 2j]).conj(), torch.eye(2).to_sparse()]
        return {"odd": odd, "twice": (grid, grid), "model": torch.nn.Linear(2, 2), "ref": aliquot.put("in")}

    def check(self, got):
        expected = make(self)
        assert repr(got["odd"]) == repr(expected["odd"])
        assert repr(got["model"].state_dict()) == repr(expected["model"].state_dict())
        weight = got["model"].weight
        assert isinstance(weight, self.torch.nn.Parameter)
        return got["twice"][0] is got["twice"][1], weight.requires_grad, aliquot.get(got["ref"])

    assert aliquot.get(ranks[reader].run.remote(check, ranks[0].send.remote(make))) == (True, True, "in")


def test_a_busy_sender_serves_its_readers_and_both_can_send_at_once(ranks, tmp_path):
    gate, sent = Gate(tmp_path / "gate"), [rank.send.remote(weights) for rank in ranks[:2]]
    swapped = [rank.run.remote(as_list, other) for rank, other in zip(ranks, sent[::-1], strict=False)]
    busy = ranks[0].run.remote(lambda self: gate.wait())
    nested = ranks[1].run.remote(lambda self, refs: aliquot.get(refs[0]).tolist(), sent)

    assert aliquot.get([*swapped, nested], timeout=30) == [[0, 1, 2, 3]] * 3
    gate.open()
    aliquot.get(busy)


def test_the_sender_keeps_a_tensor_exactly_as_long_as_a_reference_lives(ranks):
    sent = ranks[0].send.remote(lambda self: self.weights[1:])
    aliquot.get(ranks[1].run.remote(lambda self, refs: setattr(self, "borrowed", refs), [sent]))
    del sent

    with pytest.raises(TimeoutError, match="still refers"):
        aliquot.get(ranks[0].run.remote(lambda self: wait_tensor_freed(self.weights, 0.05)))
    read = ranks[1].run.remote(lambda self: aliquot.get(self.borrowed.pop()).tolist())
    assert aliquot.get(read) == [1, 2, 3]
    aliquot.get(ranks[0].run.remote(lambda self: wait_tensor_freed(self.weights, 30)))


@pytest.mark.parametrize(("reader", "transport"), [(1, "auto"), (2, "gloo")], ids=["its group", "no group"])
def test_each_run_of_a_graph_sends_the_values_of_that_run(ranks, reader, transport):
    def first_and_transfers(self, tensor):
        return int(tensor[0]), len(self.received)

    aliquot.get(ranks[reader].run.remote(note_what_is_received))
    with InputNode() as given:
        node = ranks[0].run.bind(lambda self, step: self.weights.add_(step), given)
        node.with_tensor_transport(transport, device="cpu")
        graph = ranks[reader].run.bind(first_and_transfers, node)
    compiled = graph.experimental_compile()

    assert aliquot.get([compiled.execute(1) for _ in range(3)]) == [(1, 1), (2, 2), (3, 3)]


def test_mistakes_name_their_fix(ranks):
    with pytest.raises(ValueError, match="create_collective_group"):
        aliquot.get(ranks[0].send.options(tensor_transport="nccl").remote(weights))
    with pytest.raises(ValueError, match="one result"):
        ranks[0].send.options(num_returns=2).remote(weights)
    with pytest.raises(ValueError, match="enable_tensor_transport=False"):
        Rank.options(enable_tensor_transport=False).remote()
    for actors, backend, complaint in ((ranks, "mpi", "backend"), (ranks[:1] * 2, "gloo", "each once")):
        with pytest.raises(ValueError, match=complaint):
            create_collective_group(actors, backend)
    with pytest.raises(ValueError, match="already named"):
        create_collective_group(ranks, "gloo", "pair")


def test_a_dead_sender_is_reported_and_its_group_can_be_destroyed(ranks):
    doomed = Rank.remote()
    group = create_collective_group([doomed, ranks[1]], "gloo")
    assert (get_collective_groups([doomed]), group.get_rank(ranks[1])) == ([group], 1)
    sent = doomed.send.remote(weights)
    doomed.run.remote(lambda self: os._exit(1)).future().exception()

    with pytest.raises(ActorDiedError):
        aliquot.get(ranks[1].run.remote(as_list, sent), timeout=30)
    destroy_collective_group(group)
    assert [each.name for each in get_collective_groups()] == ["pair"]


def test_a_result_outlives_its_group_and_another_of_the_same_name(ranks):
    create_collective_group(ranks[1:], "gloo", "again")
    sent = ranks[1].send.remote(weights)
    destroy_collective_group("again")
    create_collective_group(ranks[:0:-1], "gloo", "again")

    assert aliquot.get(ranks[2].run.remote(as_list, sent), timeout=30) == [0, 1, 2, 3]
    destroy_collective_group("again")


def test_a_sender_that_dies_while_sending_loses_the_result(ranks):
    def send_nothing(self):
        tensor_transport.Membership.start_sending = lambda *_: None
        return self.weights

    def kill_once_asked(self, refs):
        transfer = tensor_transport.Membership._transfer
        with mock.patch.object(
            tensor_transport.Membership, "_transfer", lambda *args: [aliquot.kill(doomed), transfer(*args)]
        ):
            aliquot.get(refs[0])

    doomed = Rank.remote()
    group = create_collective_group([doomed, ranks[2]], "gloo")

    with pytest.raises(ObjectLostError, match="stopped coming"):
        aliquot.get(ranks[2].run.remote(kill_once_asked, [doomed.send.remote(send_nothing)]), timeout=30)
    destroy_collective_group(group)


def test_a_group_that_cannot_form_leaves_no_actor_waiting(ranks):
    dead = Rank.remote()
    aliquot.kill(dead)

    with pytest.raises(ActorDiedError):
        create_collective_group([ranks[0], dead], "gloo")
    with pytest.raises(ValueError, match="wait for itself"):
        aliquot.get(ranks[0].run.remote(lambda self: create_collective_group(ranks, "gloo")), timeout=30)


def test_an_actor_without_pytorch_leaves_no_other_waiting(ranks):
    lacking = Rank.remote()
    aliquot.get(lacking.run.remote(lambda self: sys.modules.update({"torch.distributed": None})))
    graph = lacking.run.bind(as_list, ranks[0].run.bind(weights, InputNode()).with_tensor_transport("gloo"))

    for join in (graph.experimental_compile, lambda: create_collective_group([ranks[0], lacking], "gloo")):
        with pytest.raises(ModuleNotFoundError, match="needs PyTorch"):
            join()
        assert aliquot.get(ranks[0].run.remote(lambda self: "free"), timeout=30) == "free"
