import os
import signal
import subprocess

import numpy as np
import pytest

import aliquot
from aliquot._client.queries import ask
from aliquot._wire import queries
from aliquot.util import placement_group, placement_group_table
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.cluster.machines import ALIQUOT
from tests.support import Gate, eventually


def here():
    return aliquot.get_runtime_context().get_node_id()


@aliquot.remote(max_retries=0)
def large(started=None, release=None):
    if started:
        started.open()
        release.wait()
    return np.ones(100_000)


@aliquot.remote(num_cpus=1, max_restarts=1)
class Resident:
    def place(self, started=None, release=None):
        if started:
            started.open()
            release.wait()
        return here()


def test_the_command_moves_everything_and_fails_no_call(cluster, tmp_path):
    leaving = cluster.add_node(num_cpus=3, node_name="leaving")
    group = placement_group([{"CPU": 1}])
    actor = Resident.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
    earlier = large.remote()
    aliquot.wait([earlier], fetch_local=False)
    in_task, in_method, release = (Gate(tmp_path / name) for name in "abc")
    task, running, queued = (
        large.remote(in_task, release),
        actor.place.remote(in_method, release),
        actor.place.remote(),
    )
    in_task.wait()
    in_method.wait()
    spare = cluster.add_node(num_cpus=2)

    command = [*ALIQUOT, "drain", "leaving", f"--address={cluster.address}", "--reason=new disks"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as drain:
        eventually(lambda: any(node["draining"] for node in ask(queries.Nodes())))
        assert aliquot.get(aliquot.remote(here).remote()) == spare.node_id
        listing = [*ALIQUOT, "list", "nodes", f"--address={cluster.address}"]
        assert subprocess.check_output(listing, text=True).count("ALIVE (draining)") == 1
        release.open()
        assert "The node has left: it was drained (new disks)." in drain.communicate(timeout=60)[0]

    eventually(lambda: not leaving.remaining_processes_alive())
    assert aliquot.get([running, queued]) == [leaving.node_id, spare.node_id]
    assert [array.sum() for array in aliquot.get([earlier, task])] == [100_000] * 2
    assert placement_group_table(group)["bundles_to_node_id"] == {0: spare.node_id}


def test_calls_that_reach_an_actor_as_it_exits_go_to_its_next_process(cluster, tmp_path):
    @aliquot.remote(num_cpus=1, max_restarts=1)
    class Lingering:
        async def place(self):
            return here()

        def __del__(self):
            exiting.open()
            release.wait()

    exiting, release = Gate(tmp_path / "exiting"), Gate(tmp_path / "release")
    leaving, actor = cluster.add_node(), Lingering.remote()
    aliquot.get(actor.place.remote())
    ask(queries.Drain(leaving.node_id, 60.0))
    exiting.wait()

    late = actor.place.remote()
    spare = cluster.add_node()
    release.open()

    assert aliquot.get(late) == spare.node_id


def test_sigterm_hands_over_the_objects_and_ends_the_rest_at_the_deadline(cluster):
    leaving = cluster.add_node(num_cpus=2, env_vars={"ALIQUOT_DRAIN_SECONDS": "0.2"})
    result, mortal = large.remote(), Resident.options(max_restarts=0).remote()
    aliquot.wait([result, mortal.place.remote()], num_returns=2, fetch_local=False)

    os.kill(leaving.pid, signal.SIGTERM)
    eventually(lambda: not leaving.remaining_processes_alive())

    assert aliquot.get(result).sum() == 100_000
    with pytest.raises(aliquot.exceptions.ActorDiedError, match=r"lost with its node.*stopped") as caught:
        aliquot.get(mortal.place.remote())
    assert caught.value.preempted


@pytest.mark.slow
def test_a_drain_goes_on_under_the_next_head(cluster, tmp_path):
    leaving = cluster.add_node(num_cpus=2)
    started, release = Gate(tmp_path / "started"), Gate(tmp_path / "release")
    task = large.remote(started, release)
    started.wait()
    assert ask(queries.Drain(leaving.node_id, 600.0))

    cluster.remove_node(cluster.head_node, allow_graceful=False)
    cluster.add_node(num_cpus=0)
    later = aliquot.remote(here).remote()
    spare = cluster.add_node()
    assert aliquot.get(later) == spare.node_id
    release.open()

    eventually(lambda: not leaving.remaining_processes_alive())
    assert aliquot.get(task).sum() == 100_000


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [{"node_lease": 3}], indirect=True)
def test_a_draining_node_that_loses_its_lease_does_not_join_again(cluster):
    leaving = cluster.add_node(num_cpus=1)
    staying = Resident.options(max_restarts=0).remote()
    aliquot.get(staying.place.remote())
    ask(queries.Drain(leaving.node_id, 600.0, "new disks"))
    aliquot.get(staying.place.remote())

    cluster.remove_node(cluster.head_node, allow_graceful=False)

    eventually(lambda: not leaving.remaining_processes_alive())
