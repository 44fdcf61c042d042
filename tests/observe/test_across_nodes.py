import pytest

import aliquot
from aliquot import explain
from aliquot._client.queries import ask
from aliquot._observe.observer import observing
from aliquot._wire import local, queries
from aliquot.cluster_utils import Cluster
from aliquot.util import state
from tests.observe.work import Holder, echo, started
from tests.support import eventually


@pytest.fixture(scope="module")
def cluster():
    aliquot.shutdown()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALIQUOT_TOKEN", "5eed" * 16)
        with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) as cluster:
            cluster.a, cluster.b = (cluster.add_node(num_gpus=2, labels={"zone": zone}) for zone in "ab")
            yield cluster


@pytest.fixture
def names(cluster):
    """Joins the cluster, and gives the names of the two nodes with GPUs."""
    with aliquot.init(cluster.address):
        yield [node["name"] for node in state.status()["nodes"] if not node["head"]]


def on(zone, **options):
    return started(label_selector={"zone": zone}, **options)


def test_gpus_on_different_nodes_are_fragments_too(names):
    _holders = on("a", num_gpus=1), on("b", num_gpus=1)

    text = explain(echo.options(num_gpus=2).remote())

    assert f"needs 2 GPUs; 2 is free, but as 1 on {names[0]} and 1 on {names[1]}, held by" in text
    assert "Parts of different nodes do not add up" in text


def test_a_free_gpu_and_a_free_cpu_on_different_nodes_do_not_help(names):
    (_gpus, _), (_cpu, pid) = on("a", num_gpus=2), on("b", num_cpus=1)

    assert (
        f"needs 1 CPU and 1 GPU on one node; {names[1]} comes nearest, but has 0 CPUs free, with the rest "
        f"held by the actor Holder (pid {pid})"
    ) in explain(Holder.options(num_cpus=1, num_gpus=1).remote())


def test_calls_and_output_are_gathered_from_every_node(cluster, names, occupy):
    actors = [on(zone, num_gpus=0.5)[0] for zone in "ab"]
    aliquot.get([actor.say.remote("hello") for actor in actors])
    _running = [occupy(actor.hold) for actor in actors]

    running = state.list_tasks(filters=[("state", "=", "RUNNING")])
    tracks = {event["args"]["name"] for event in aliquot.timeline() if event["name"] == "process_name"}

    assert {task.node_id for task in running} == {cluster.a.node_id, cluster.b.node_id}
    assert tracks >= {f"GPU 0 ({name})" for name in names}
    assert "which is busy with Holder.hold" in explain(actors[1].pid.remote())
    eventually(lambda: list(state.get_log(node_id=cluster.b.node_id)) == ["hello\n"])


def test_a_machine_outside_the_cluster_can_watch_and_is_not_shown_as_a_node(cluster, monkeypatch):
    monkeypatch.setattr(local, "find_started", lambda head: [])

    assert len(state.status(cluster.address)["nodes"]) == len(state.list_nodes(cluster.address)) == 3


def test_a_watcher_does_not_keep_its_node_from_being_idle(cluster, names):
    address = next(found for found in local.find_all() if f"-{cluster.a.pid}-" in found)

    with observing(address) as observer:
        assert observer.client.identity.node == cluster.a.node_id
        eventually(
            lambda: {node["id"]: node["idle"] for node in ask(queries.Demand())["nodes"]}[cluster.a.node_id]
        )
