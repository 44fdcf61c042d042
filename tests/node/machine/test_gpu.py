"""Asks the CUDA driver, inside workers, which devices they really got."""

import ctypes
import subprocess
import sys
import uuid

import pytest

import aliquot
from aliquot.util.placement_group import PlacementGroupSchedulingStrategy, placement_group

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
def gpus():
    """Counted in another process, so that this one never starts CUDA."""
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True, check=False).returncode:
        pytest.skip("this machine has no CUDA driver, or no GPU that it can use")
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
