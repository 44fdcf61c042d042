import subprocess
import sys
import textwrap

import numpy as np
import pytest

import aliquot
from aliquot._client.queries import ask
from aliquot._wire import queries
from aliquot.exceptions import ActorDiedError, TaskUnschedulableError
from aliquot.util import placement_group, placement_group_table, remove_placement_group
from aliquot.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from tests.support import Gate, eventually, run_script

call = aliquot.remote(lambda function, *args: function(*args))
where = aliquot.remote(lambda: aliquot.get_runtime_context().get_node_id())


@aliquot.remote
class Notebook:
    def __init__(self):
        self.lines = []

    def add(self, line):
        self.lines.append(line)
        return self.lines


@pytest.fixture(autouse=True)
def _idle_cluster(three_nodes):
    eventually(lambda: aliquot.available_resources() == aliquot.cluster_resources())


def on(name):
    return call.options(resources={name: 1})


def free_gpus():
    return aliquot.available_resources().get("GPU", 0)


def test_the_ledger_counts_every_node():
    assert {name: aliquot.cluster_resources()[name] for name in ("CPU", "GPU")} == {"CPU": 4, "GPU": 4}
    assert [node["Alive"] for node in aliquot.nodes()] == [True] * 3


def test_a_large_result_goes_from_node_to_node_and_to_the_driver():
    made = on("a").remote(np.arange, 3_000_000)
    assert aliquot.get(on("b").remote(np.sum, made)) == np.arange(3_000_000).sum()
    assert np.array_equal(aliquot.get(made), np.arange(3_000_000))


def test_a_reference_nested_in_a_value_works_on_another_node():
    boxed = on("a").remote(lambda: [aliquot.put(bytes(1_000_000))])
    assert aliquot.get(on("b").remote(lambda box: len(aliquot.get(box[0])), boxed)) == 1_000_000


def test_calls_from_another_node_reach_an_actor_in_order():
    notebook = Notebook.options(resources={"a": 1}).remote()
    writer = on("b").remote(
        lambda box: aliquot.get([box[0].add.remote(n) for n in range(200)][-1]), [notebook]
    )
    assert aliquot.get(writer) == list(range(200))


def test_prints_on_another_node_reach_the_driver(capsys):
    aliquot.get(on("b").remote(print, "from afar"))
    eventually(lambda: "from afar" in capsys.readouterr().out)


@pytest.mark.parametrize(
    ("strategy", "bundles", "nodes"),
    [("PACK", 2, 1), ("PACK", 3, 2), ("STRICT_PACK", 2, 1), ("SPREAD", 3, 2), ("STRICT_SPREAD", 2, 2)],
)
def test_a_strategy_uses_the_nodes_that_it_says_and_work_follows_its_bundle(strategy, bundles, nodes):
    group = placement_group([{"CPU": 1, "GPU": 1}] * bundles, strategy=strategy)
    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(bundles)]
    ran = aliquot.get([where.options(scheduling_strategy=each).remote() for each in strategies])
    assert dict(enumerate(ran)) == placement_group_table(group)["bundles_to_node_id"]
    assert len(set(ran)) == nodes
    remove_placement_group(group)


def test_affinity_chooses_the_node_and_a_hard_one_to_no_node_fails(three_nodes):
    def bound(node_id, soft):
        strategy = NodeAffinitySchedulingStrategy(node_id, soft)
        return aliquot.get(where.options(scheduling_strategy=strategy).remote())

    for node in (three_nodes.a, three_nodes.b):
        assert bound(node.node_id, soft=False) == bound(node.node_id, soft=True) == node.node_id
    assert bound("0" * 56, soft=True) in (three_nodes.a.node_id, three_nodes.b.node_id)
    with pytest.raises(TaskUnschedulableError):
        bound("0" * 56, soft=False)


def test_labels_choose_the_node_of_a_task_and_of_each_bundle(three_nodes):
    a, b = three_nodes.a.node_id, three_nodes.b.node_id
    assert aliquot.get(where.options(label_selector={"zone": "!a"}).remote()) == b
    group = placement_group([{"CPU": 1}] * 2, bundle_label_selector=[{"zone": "b"}, {"zone": "in(a,c)"}])
    aliquot.get(group.ready())
    assert placement_group_table(group)["bundles_to_node_id"] == {0: b, 1: a}
    remove_placement_group(group)


def test_a_killed_driver_frees_all_but_what_it_made_detached(three_nodes, tmp_path):
    source = f"""
        import os, aliquot
        aliquot.init({three_nodes.address!r}, namespace="shared")

        @aliquot.remote(num_cpus=0, num_gpus=1)
        class Holder:
            def ping(self): return "pong"

        actors = [Holder.remote(), Holder.options(name="kept", lifetime="detached").remote()]
        groups = [aliquot.util.placement_group([{{"GPU": 1}}], **options)
                  for options in ({{}}, dict(name="kept", lifetime="detached"))]
        aliquot.get([actor.ping.remote() for actor in actors] + [group.ready() for group in groups])
        print(aliquot.available_resources().get("GPU", 0), flush=True)
        os.kill(os.getpid(), 9)
    """
    assert run_script(tmp_path, source).stdout == "0\n"
    eventually(lambda: free_gpus() == 2)
    assert aliquot.get(aliquot.get_actor("kept").ping.remote()) == "pong"
    aliquot.kill(aliquot.get_actor("kept"))
    remove_placement_group(aliquot.util.get_placement_group("kept"))
    eventually(lambda: free_gpus() == 4)


def test_a_driver_within_a_reservation_sees_and_uses_only_that(three_nodes, tmp_path):
    group = placement_group([{"CPU": 1, "GPU": 1}], name="team", bundle_label_selector=[{"zone": "b"}])
    aliquot.get(group.ready())
    source = f"""
        import aliquot
        aliquot.init({three_nodes.address!r}, namespace="shared", within="team")
        print(aliquot.cluster_resources()["GPU"], len(aliquot.nodes()))
        where = aliquot.remote(lambda: aliquot.get_runtime_context().get_node_id())
        print(aliquot.get(where.remote()))
        inner = aliquot.util.placement_group([{{"GPU": 0.5}}] * 2)
        print(inner.wait(30), aliquot.util.placement_group([{{"GPU": 0.5}}]).wait(0.1))
    """
    done = run_script(tmp_path, source)
    assert done.stdout.split() == ["1.0", "1", three_nodes.b.node_id, "True", "False"], done.stderr
    remove_placement_group(group)
    eventually(lambda: free_gpus() == 4)


@pytest.mark.slow
def test_a_flood_of_prints_from_another_node_cannot_fill_the_head(three_nodes, tmp_path):
    done = Gate(tmp_path / "done")
    source = f"""
        import aliquot
        aliquot.init({three_nodes.address!r})

        @aliquot.remote
        def flood():
            for _ in range(300_000):
                print("x" * 999)
            open({done.path!r}, "w").close()

        aliquot.get(flood.remote())
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as driver:
        done.wait()
        output = driver.stdout.read()
    assert len(output) < 200_000_000
    assert b"prints were dropped" in output


def test_a_refused_message_costs_its_sender_the_connection_and_the_node_nothing():
    @aliquot.remote(resources={"a": 1})
    class Rogue:
        def garble(self):
            ask(queries.ReportPlan({"starting": 1}))

    bystander = Notebook.options(resources={"a": 1}).remote()
    aliquot.get(bystander.add.remote("before"))

    with pytest.raises(ActorDiedError):
        aliquot.get(Rogue.remote().garble.remote())

    assert aliquot.get(bystander.add.remote("after")) == ["before", "after"]
