import os
import signal
import time

import numpy as np
import psutil
import pytest

import aliquot
from aliquot._client import session
from aliquot._wire import local
from aliquot.cluster_utils import Cluster
from aliquot.exceptions import ActorDiedError, ObjectLostError, RayError
from aliquot.util import placement_group, placement_group_table
from tests.support import Gate, eventually, is_running, run_script


@aliquot.remote(num_cpus=1, max_restarts=1, max_task_retries=1)
class Resident:
    def place(self):
        return aliquot.get_runtime_context().get_node_id(), os.getpid()


@aliquot.remote
def held_open(started, release):
    started.open()
    release.wait()
    return aliquot.get_runtime_context().get_node_id()


def test_a_lost_nodes_task_actor_and_bundle_move_and_its_object_is_an_error(cluster, tmp_path):
    doomed = cluster.add_node(num_cpus=5)
    copied, lost = (aliquot.remote(max_retries=0)(lambda: np.ones(100_000)).remote() for _ in range(2))
    aliquot.get(copied)
    aliquot.wait([lost], fetch_local=False)
    actor, mortal, group = (
        Resident.remote(),
        Resident.options(max_restarts=0).remote(),
        placement_group([{"CPU": 1}]),
    )
    started, release = Gate(tmp_path / "started"), Gate(tmp_path / "release")
    task = held_open.remote(started, release)
    (_, pid), *_ = aliquot.get([actor.place.remote(), mortal.place.remote(), group.ready()])
    started.wait()
    spare = cluster.add_node(num_cpus=3)

    cluster.remove_node(doomed, allow_graceful=False)
    cluster.wait_for_nodes()
    release.open()

    assert not is_running(pid)
    assert aliquot.get(task) == aliquot.get(actor.place.remote())[0] == spare.node_id
    assert placement_group_table(group)["bundles_to_node_id"] == {0: spare.node_id}
    assert aliquot.get(copied).sum() == 100_000
    with pytest.raises(
        ObjectLostError, match=rf"<lambda> .* lost with the node .*{doomed.node_id}.*max_retries=0"
    ):
        aliquot.get(lost)
    with pytest.raises(ActorDiedError, match="lost with its node"):
        aliquot.get(mortal.place.remote())


@pytest.mark.parametrize("cluster", [{"node_lease": 2}], indirect=True)
def test_workers_end_with_the_lease_if_no_head_follows_a_killed_one(cluster):
    node = cluster.add_node()
    actor = Resident.remote()
    _, pid = aliquot.get(actor.place.remote())

    cluster.remove_node(cluster.head_node, allow_graceful=False)

    eventually(lambda: not is_running(pid))
    with pytest.raises(RayError, match="agent is lost"):
        aliquot.get(actor.place.remote())
    assert node.remaining_processes_alive()


def test_a_test_cluster_ends_with_a_killed_program(tmp_path):
    source = """
        import os
        from aliquot.cluster_utils import Cluster
        cluster = Cluster(initialize_head=True)
        print(cluster.head_node.pid, cluster.add_node().pid, flush=True)
        os.kill(os.getpid(), 9)
    """
    pids = [int(word) for word in run_script(tmp_path, source).stdout.split()]
    assert len(pids) == 2
    eventually(lambda: not any(map(is_running, pids)))


def test_a_misspelt_node_option_is_refused():
    with pytest.raises(TypeError, match="num_gpu"):
        Cluster(initialize_head=True, head_node_args={"num_gpu": 1})


@pytest.mark.slow
def test_a_frozen_agents_workers_are_gone_before_its_actor_restarts(cluster):
    frozen = cluster.add_node()
    actor = Resident.remote()
    _, pid = aliquot.get(actor.place.remote())
    large = aliquot.get(actor.__ray_call__.remote(lambda _: [aliquot.put(np.ones(100_000))]))[0]
    spare = cluster.add_node()

    os.kill(frozen.pid, signal.SIGSTOP)
    eventually(lambda: not is_running(pid))

    assert aliquot.cluster_resources()["CPU"] == 2
    with pytest.raises(ObjectLostError):
        aliquot.get(large)
    assert aliquot.get(actor.place.remote())[0] == spare.node_id


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [{"node_lease": 24}], indirect=True)
def test_a_hung_agents_work_moves_before_its_lease_ends_but_a_paused_machine_loses_nothing(cluster):
    node = cluster.add_node()
    actor = Resident.remote()
    place = aliquot.get(actor.place.remote())
    machine = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
    for process in machine:
        process.suspend()
    time.sleep(10)
    for process in machine:
        process.resume()
    assert aliquot.get(actor.place.remote()) == place

    machine[0].suspend()
    (lost,) = eventually(lambda: [each for each in aliquot.nodes() if not each["Alive"]])
    assert "its agent hung for 8 s" in lost["DeathReasonMessage"] and not is_running(place[1])

    machine[0].resume()
    assert aliquot.get(actor.place.remote(), timeout=60)[0] != node.node_id
    assert node.remaining_processes_alive()


@pytest.mark.slow
def test_a_quiet_cluster_outlasts_its_leases(cluster):
    node = cluster.add_node()
    aliquot.get(aliquot.remote(lambda: time.sleep(11)).options(max_retries=0).remote())
    assert node.remaining_processes_alive()


def test_a_driver_that_comes_before_the_front_is_served_by_the_heads_own_agent(cluster):
    (own,) = (each for each in local.find_started(cluster.address) if local.role_of(each).kind == "head")
    with local.connect(own) as sock:
        session._join(sock, session._describe_job(session.Settings(), False), timeout=30).close()
