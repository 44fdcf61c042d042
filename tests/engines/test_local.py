import subprocess
import sys

import psutil
import pytest

import aliquot
from aliquot.autoscaler.sdk import request_resources
from tests.engines.harness import ALIQUOT, PAIR, agent_of, eventually, grow_survive_and_shrink

LOCAL = {"type": "local"}


def test_a_program_gets_gpu_nodes_survives_losing_one_and_gives_them_back(cluster):
    autoscaler = psutil.Process(cluster.autoscale(LOCAL, {"pair": PAIR}).pid)

    grow_survive_and_shrink([sys.executable], lambda: len(autoscaler.children()))


@pytest.mark.slow
def test_an_idle_node_hands_over_the_only_copy_of_an_object_and_leaves(cluster):
    cluster.autoscale(LOCAL, {"pair": PAIR})
    large = aliquot.remote(max_retries=0)(lambda: bytes(10**7)).remote()
    aliquot.wait([large], fetch_local=False)

    eventually(lambda: not cluster.instances())

    assert len(aliquot.get(large)) == 10**7


@pytest.mark.slow
def test_nodes_get_different_gpus_of_the_list_and_end_with_the_autoscaler(cluster):
    autoscaler = cluster.autoscale({**LOCAL, "gpus": [4, 5, 6, 7, 8]}, {"pair": PAIR})
    request_resources(bundles=[{"GPU": 2}] * 3)
    cluster.wait_for_log("provider.gpus has 1 left")
    eventually(lambda: len(cluster.instances()) == 2)
    agents = [agent_of(instance) for instance in cluster.instances()]
    assert sorted(agent.environ()["CUDA_VISIBLE_DEVICES"] for agent in agents) == ["4,5", "6,7"]

    autoscaler.terminate()

    assert autoscaler.wait() == 0
    eventually(lambda: not cluster.instances())


def test_the_autoscaler_ends_with_an_error_when_the_head_ends(cluster):
    autoscaler = cluster.autoscale(LOCAL, {"pair": PAIR})
    cluster.wait_for_log("Scaling the cluster")

    cluster.head.terminate()

    assert autoscaler.wait() == 1
    assert f"Error: The head at {cluster.address} is gone" in cluster.log.read_text()


def test_a_mistake_in_the_config_is_one_line_of_error(tmp_path):
    (tmp_path / "c.yaml").write_text("address: head:7379\nprovider:\n  type: slrum\n")

    done = subprocess.run([*ALIQUOT, "autoscale", "c.yaml"], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 1
    assert (
        done.stderr
        == "Error: c.yaml, line 3: provider.type: there is no provider 'slrum'. Did you mean 'slurm'?\n"
    )


@pytest.mark.slow
def test_a_lost_bundle_of_a_strict_spread_group_gets_a_new_node(cluster):
    cluster.autoscale(LOCAL, {"pair": PAIR})
    group = aliquot.util.placement_group([{"GPU": 0.1}] * 2, "STRICT_SPREAD")
    aliquot.get(group.ready())
    lost, _ = cluster.instances()

    agent_of(lost).kill()

    eventually(lambda: lost not in cluster.instances() and len(cluster.instances()) == 2)
    eventually(lambda: aliquot.util.placement_group_table(group)["state"] == "CREATED")


@pytest.mark.slow
def test_a_request_in_bytes_gets_a_node_whose_gpus_are_large_enough(cluster):
    kinds = {"small": PAIR | {"gpu_memory": "24GiB"}, "large": PAIR | {"gpu_memory": "80GiB", "cost": 3}}
    cluster.autoscale(LOCAL, kinds)

    @aliquot.remote(gpu_memory="40GiB")
    def share():
        return aliquot.get_runtime_context().get_assigned_resources()["GPU"]

    assert aliquot.get(share.remote()) == 0.5
    assert "1 x large" in cluster.log.read_text() and "x small" not in cluster.log.read_text()
