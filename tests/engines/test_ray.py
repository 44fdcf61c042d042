"""Run by .ci/engine-ray."""

import os
import sys

import pytest

from aliquot.autoscaler.sdk import request_resources
from tests.engines.harness import PAIR, agent_of, eventually, grow_survive_and_shrink

pytestmark = pytest.mark.engine

PROVIDER = {"type": "ray", "address": os.environ.get("ENGINE_RAY_ADDRESS")}


@pytest.fixture(scope="module")
def gpus_held():
    import ray

    ray.init(address=PROVIDER["address"], log_to_driver=False)
    yield lambda: 8 - ray.available_resources().get("GPU", 0)
    ray.shutdown()


@pytest.fixture(autouse=True)
def all_gpus_are_given_back(gpus_held):
    yield
    eventually(lambda: gpus_held() == 0)


def test_a_program_gets_gpu_nodes_survives_losing_one_and_gives_them_back(cluster, gpus_held):
    cluster.autoscale(PROVIDER, {"pair": PAIR})

    grow_survive_and_shrink([sys.executable], lambda: gpus_held() / 2)


def test_an_agent_does_not_outlive_the_actor_that_holds_its_gpus(cluster, gpus_held):
    cluster.autoscale(PROVIDER, {"pair": PAIR})

    grow_survive_and_shrink(
        [sys.executable], lambda: gpus_held() / 2, lambda name: agent_of(name).parent().kill()
    )


def test_ray_gets_its_gpus_back_when_the_head_ends_even_with_no_autoscaler(cluster, gpus_held):
    autoscaler = cluster.autoscale(PROVIDER, {"pair": PAIR})
    request_resources(bundles=[{"GPU": 1}])
    eventually(lambda: cluster.instances() and gpus_held() == 2)

    autoscaler.kill()
    cluster.head.terminate()

    eventually(lambda: gpus_held() == 0)


def test_a_type_that_ray_cannot_place_gives_way_to_another(cluster):
    cheap = {**PAIR, "cost": 0.5, "actor": {"resources": {"absent": 1}}}
    cluster.autoscale(PROVIDER, {"cheap": cheap, "pair": PAIR}, start_timeout_s=8)

    request_resources(bundles=[{"GPU": 1}])

    assert eventually(cluster.instances)[0].startswith("pair-")
