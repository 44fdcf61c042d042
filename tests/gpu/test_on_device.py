"""What only a real GPU can show: `pytest -m gpu`. It needs 8 GiB free, and skips absent frameworks."""

import ctypes
import os
import sys
import uuid
from importlib.util import find_spec

import pytest

import aliquot
from aliquot.exceptions import OutOfMemoryError
from aliquot.util import collective, state
from aliquot.util.placement_group import PlacementGroupSchedulingStrategy, placement_group
from tests.fake_nvml import GIB

pytestmark = pytest.mark.gpu


def uuids_that_cuda_sees():
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for ordinal in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        assert cuda.cuDeviceGet(ctypes.byref(device), ordinal) == 0
        assert cuda.cuDeviceGetUuid_v2(raw, device) == 0
        found.append(str(uuid.UUID(bytes=raw.raw)))
    return found


@pytest.fixture(scope="module")
def gpus(cuda_driver):
    aliquot.init(num_cpus=2)
    yield int(aliquot.cluster_resources()["GPU"])
    aliquot.shutdown()


look = aliquot.remote(num_cpus=0)(uuids_that_cuda_sees)


def test_work_without_a_gpu_sees_none(gpus):
    assert aliquot.get(look.remote()) == []


def test_a_task_that_asks_for_every_gpu_sees_each_once(gpus):
    assert len(set(aliquot.get(look.options(num_gpus=gpus).remote()))) == gpus


def test_tasks_and_actors_in_a_bundle_get_that_bundles_device(gpus):
    @aliquot.remote(num_cpus=0, num_gpus=0.5)
    class Holder:
        def look(self):
            return uuids_that_cuda_sees()

    group = placement_group([{"GPU": 1}] * gpus)
    for place in group.devices():
        strategy = PlacementGroupSchedulingStrategy(group, place.bundle)
        actor = Holder.options(scheduling_strategy=strategy).remote()
        task = look.options(num_gpus=0.5, scheduling_strategy=strategy).remote()
        expected = [place.gpu_uuids[0].partition("-")[2]]
        assert aliquot.get([actor.look.remote(), task]) == [expected, expected]
    aliquot.util.remove_placement_group(group)


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"needs {module}")


@aliquot.remote(num_cpus=0)
class Model:
    def __init__(self):
        self.was_born_with_torch = "torch" in sys.modules
        import torch

        self.torch, self.kept = torch, []

    def take(self, size, lift_cap=False):
        if lift_cap:
            self.torch.cuda.set_per_process_memory_fraction(1.0)
        self.kept.append(self.torch.ones(size, dtype=self.torch.uint8, device="cuda"))
        return self.compute()

    def compute(self):
        ones = self.torch.ones(1, 1, 64, 64, device="cuda")
        return (ones @ ones).mean().item() + self.torch.conv2d(ones, ones).item()

    def fill(self):
        """Take all that the cap allows, after loading cuBLAS and cuDNN."""
        self.compute()
        while True:
            try:
                self.kept.append(self.torch.ones(GIB // 32, dtype=self.torch.uint8, device="cuda"))
            except self.torch.cuda.OutOfMemoryError:
                return self.torch.cuda.memory_reserved()

    def run(self, function):
        return function(self.torch)


ANSWER = 64 + 64 * 64


@pytest.fixture
def pair(gpus):
    """Two PyTorch processes on one device, with 3 GiB each."""
    group = placement_group([{"GPU": 1}])
    inside = Model.options(gpu_memory=3 * GIB, scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0))
    yield inside.remote(), inside.remote()
    aliquot.util.remove_placement_group(group)


def share_of(actor):
    pid = aliquot.get(actor.run.remote(lambda torch: os.getpid()))
    shares = [share for gpu in state.status()["nodes"][0]["gpus"] for share in gpu["shares"]]
    share = next(share for share in shares if share["pid"] == pid)
    if not share["memory_used"]:
        pytest.skip("this driver does not give this container's pids their memory, so caps are cooperative")
    return share


@needs("torch")
def test_pytorch_refuses_more_than_the_cap_and_both_processes_run_on(pair):
    greedy, modest = pair
    assert aliquot.get(modest.take.remote(GIB)) == ANSWER

    with pytest.raises(RuntimeError, match="out of memory"):
        aliquot.get(greedy.take.remote(4 * GIB))
    assert aliquot.get([greedy.compute.remote(), modest.take.remote(GIB)]) == [ANSWER] * 2


@needs("torch")
def test_a_process_that_escapes_its_cap_is_ended_and_its_neighbour_runs_on(pair):
    greedy, modest = pair
    assert aliquot.get([each.take.remote(GIB) for each in pair]) == [ANSWER] * 2
    assert GIB < share_of(greedy)["memory_used"] < 3 * GIB

    greedy.take.remote(3 * GIB, lift_cap=True)
    aliquot.get(aliquot.util.actor_death(greedy), timeout=30)

    with pytest.raises(OutOfMemoryError, match=r"used [45].* GiB of GPU .* its budget is 3 GiB"):
        aliquot.get(greedy.compute.remote())
    assert aliquot.get(modest.take.remote(GIB)) == ANSWER


@needs("torch")
def test_a_process_that_fills_its_cap_stays_within_its_budget(pair):
    assert 2 * GIB < aliquot.get(pair[0].fill.remote()) < 3 * GIB
    assert share_of(pair[0])["memory_used"] <= 3 * GIB


@needs("torch")
def test_an_actor_that_is_born_with_pytorch_has_its_own_cap_and_allocator(gpus):
    aliquot.get(Model.options(num_gpus=0.1).remote().compute.remote())  # The next ones are born with it.
    env = {"env_vars": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}}
    capped, other = (
        Model.options(gpu_memory=2 * GIB).remote(),
        Model.options(num_gpus=0.1, runtime_env=env).remote(),
    )

    assert aliquot.get(capped.__ray_call__.remote(lambda model: model.was_born_with_torch))
    assert GIB < aliquot.get(capped.fill.remote()) < 2 * GIB
    assert (
        aliquot.get(other.run.remote(lambda torch: torch.cuda.get_allocator_backend())) == "cudaMallocAsync"
    )


@needs("torch")
def test_a_programs_own_fault_on_the_device_does_not_fail_the_card(pair):
    def out_of_bounds(torch):
        return torch.ones(1, device="cuda")[torch.tensor([9], device="cuda")].item()

    with pytest.raises(RuntimeError, match="CUDA error"):
        aliquot.get(pair[0].run.remote(out_of_bounds))
    assert aliquot.get(pair[1].compute.remote()) == ANSWER
    for _ in range(2):  # Each takes a new reading, and the second sees what the first led to.
        cards = state.status()["nodes"][0]["gpus"]
    assert all(card["failure"] is None and card["memory_total"] for card in cards)


@needs("torch")
def test_nccl_is_refused_on_one_device(pair):
    with pytest.raises(ValueError, match=r"The ranks 0 and 1 .* share GPU"):
        collective.create_collective_group(pair, 2, [0, 1], backend="nccl", group_name="shared")


@needs("torch")
def test_nccl_works_on_two_devices(gpus):
    def total(torch):
        collective.allreduce(mine := torch.ones(1, device="cuda"), "apart")
        return mine.item()

    if gpus < 2:
        pytest.skip("needs two GPUs")
    ranks = [Model.options(num_gpus=1).remote() for _ in range(2)]
    collective.create_collective_group(ranks, 2, [0, 1], backend="nccl", group_name="apart")

    assert aliquot.get([rank.run.remote(total) for rank in ranks]) == [2, 2]


def take_with_jax(size):
    import jax

    with jax.default_device(jax.devices("gpu")[0]):
        jax.numpy.ones(size // 4, "float32").block_until_ready()


def take_with_cupy(size):
    import cupy

    cupy.empty(size, "uint8")


def take_with_tensorflow(size):
    import tensorflow

    tensorflow.config.set_soft_device_placement(False)
    with tensorflow.device("GPU:0"):
        tensorflow.ones([size // 4])


@pytest.mark.parametrize(
    "take",
    [
        pytest.param(take_with_jax, marks=needs("jax_plugins")),
        pytest.param(take_with_cupy, marks=needs("cupy")),
        pytest.param(take_with_tensorflow, marks=needs("tensorflow")),
    ],
)
def test_another_framework_refuses_more_than_its_cap(gpus, take):
    task = aliquot.remote(gpu_memory=3 * GIB, max_retries=0)(take)

    aliquot.get(task.remote(GIB // 2))
    with pytest.raises(aliquot.exceptions.RayTaskError, match=r"(?i)memory|OOM"):
        aliquot.get(task.remote(3 * GIB))
