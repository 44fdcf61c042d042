"""NCCL between actors. All but the first need two GPUs."""

from importlib.util import find_spec

import pytest

import aliquot
from aliquot.dag import InputNode
from aliquot.experimental.collective import create_collective_group

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("torch"), reason="needs torch")]


@aliquot.remote(num_cpus=0, num_gpus=1)
class Rank:
    @aliquot.method(tensor_transport="nccl")
    def weights(self, value):
        return self.make(value)

    def make(self, value):
        import torch

        large = torch.full((1 << 22,), value, dtype=torch.bfloat16, device="cuda")
        return {"large": large, "turned": torch.arange(6, device="cuda").view(2, 3).T, "host": torch.ones(1)}

    def describe(self, weights):
        kinds = [tensor.device.type for tensor in weights.values()]
        return float(weights["large"][-1]), weights["turned"].tolist(), kinds


def described(value, kinds=("cuda", "cuda", "cpu")):
    return value, [[0, 3], [1, 4], [2, 5]], list(kinds)


@pytest.fixture
def gpus(cuda_driver):
    aliquot.shutdown()
    aliquot.init()
    yield aliquot.cluster_resources()["GPU"]
    aliquot.shutdown()


@pytest.fixture
def pair(gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    return Rank.remote(), Rank.remote()


def test_a_group_on_one_gpu_is_refused(gpus):
    group = aliquot.util.placement_group([{"GPU": 1}])
    halves = [Rank.options(num_gpus=0.5, placement_group=group).remote() for _ in range(2)]

    with pytest.raises(ValueError, match="NCCL"):
        create_collective_group(halves, "nccl")


def test_two_actors_swap_their_weights(pair):
    create_collective_group(pair, "nccl")

    for value in range(5):
        sent = [rank.weights.remote(value + number) for number, rank in enumerate(pair)]
        seen = [rank.describe.remote(other) for rank, other in zip(pair, sent[::-1], strict=True)]
        assert aliquot.get(seen, timeout=120) == [described(value + 1), described(value)]


@pytest.mark.parametrize(("device", "kinds"), [("default", ("cuda", "cuda", "cpu")), ("cpu", ("cpu",) * 3)])
def test_a_graph_makes_its_own_group(pair, device, kinds):
    node = pair[0].make.bind(InputNode()).with_tensor_transport("nccl", device=device)
    compiled = pair[1].describe.bind(node).experimental_compile()

    runs = [compiled.execute(value) for value in range(5)]

    assert aliquot.get(runs, timeout=120) == [described(value, kinds) for value in range(5)]
