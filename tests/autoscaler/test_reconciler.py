"""The reconciler in a simulated cluster, one step per second."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from aliquot.autoscaler._reconciler import Drain, Launch, Observation, Reconciler, Terminate
from aliquot.autoscaler._state import INSTANCE_LABEL, Instance
from tests.autoscaler.world import demand, group, node, node_type, request

IDLE_S, START_S = 10, 30
GPU = request(GPU=1)
ONE = node_type("one", most=10, CPU=4, GPU=1)


class Simulation:
    def __init__(self, *node_types, boot_s=3):
        self.types = {kind.name: kind for kind in node_types}
        self.boot_s = boot_s
        self.now = 0
        self.names = map(str, count())
        self.instances, self.nodes, self.joins_at = {}, {}, {}
        self.demand, self.refuses, self.stuck = demand(), {}, {}
        self.log = []
        self.restart_autoscaler()

    def restart_autoscaler(self):
        self.reconciler = Reconciler(list(self.types.values()), IDLE_S, START_S, self.names)

    def run(self, seconds, **wanted):
        self.demand = demand(**wanted) if wanted else self.demand
        for _ in range(seconds):
            self.now += 1
            for name in [name for name, at in self.joins_at.items() if at <= self.now]:
                del self.joins_at[name]
                joined = self.types[Instance(name).type].node(f"node-{name}")
                self.nodes[name] = replace(joined, labels={**joined.labels, INSTANCE_LABEL: name})
            seen = Observation(self.now, [*self.nodes.values()], self.demand, [*self.instances.values()])
            for action in self.reconciler.step(seen):
                self.log.append((self.now, action))
                self.perform(action)

    def perform(self, action):
        if isinstance(action, Drain):
            assert self.nodes.pop(action.instance_id).idle
        elif isinstance(action, Terminate):
            assert action.instance_id not in self.nodes, "a node was ended without being drained"
            self.instances.pop(action.instance_id, None)
            self.joins_at.pop(action.instance_id, None)
        elif why := self.refuses.get(action.node_type.name):
            self.reconciler.refused(action.instance_ids, why, self.now)
        else:
            for name in action.instance_ids:
                self.instances[name] = Instance(name, detail=self.stuck.get(action.node_type.name, ""))
                if action.node_type.name not in self.stuck:
                    self.joins_at[name] = self.now + self.boot_s

    def occupy(self, name):
        self.nodes[name] = replace(self.nodes[name], free={}, device_free=(0,), idle=False)

    def times(self, kind):
        return [at for at, action in self.log if isinstance(action, kind)]

    def size(self):
        return Counter(instance.type for instance in self.instances.values())

    def reasons(self):
        return " ".join(self.reconciler.report["reasons"])


def test_nodes_that_are_starting_are_not_launched_again():
    cluster = Simulation(ONE, boot_s=25)

    cluster.run(20, waiting=[GPU] * 3)

    assert cluster.times(Launch) == [1] and cluster.size() == {"one": 3}
    assert [entry["resources"] for entry in cluster.reconciler.report["starting"]] == [
        {"CPU": 4, "GPU": 1}
    ] * 3


def test_an_idle_node_goes_after_the_timeout_and_a_busy_one_stays():
    cluster = Simulation(ONE)
    cluster.run(4, waiting=[GPU] * 2)
    cluster.occupy("one-0")

    cluster.run(100, waiting=[])

    assert cluster.times(Drain) == [4 + IDLE_S]
    assert list(cluster.instances) == list(cluster.nodes) == ["one-0"]


def test_a_node_that_works_only_between_two_looks_is_not_idle():
    cluster = Simulation(ONE)
    cluster.run(4, waiting=[GPU])

    for uses in range(1, 10):
        cluster.nodes["one-0"] = replace(cluster.nodes["one-0"], uses=uses)
        cluster.run(IDLE_S - 1, waiting=[])

    assert not cluster.times(Drain)


@pytest.mark.parametrize("kind", ["floor", "on_top"])
def test_idle_nodes_stay_for_a_standing_request_and_a_timeout_longer(kind):
    cluster = Simulation(ONE)
    cluster.run(103, **{kind: [GPU] * 5})

    cluster.run(100, **{kind: [GPU] * 2})

    assert cluster.times(Launch) == [1]
    assert cluster.times(Drain) == [104 + IDLE_S] * 3


@pytest.mark.parametrize("most", [2, 5])
def test_min_workers_are_never_drained(most):
    cluster = Simulation(node_type("one", least=2, most=most, GPU=1))
    cluster.run(5, floor=[GPU] * 5)

    cluster.run(100, floor=[])

    assert cluster.size() == {"one": 2} and cluster.times(Launch) == [1]


def test_idle_nodes_stay_for_a_group_whose_last_node_is_slow():
    cluster = Simulation(ONE)
    cluster.run(4, waiting=[GPU] * 2)
    cluster.boot_s = START_S - 1

    cluster.run(START_S, groups=[group("PACK", GPU, GPU, GPU)])

    assert len(cluster.nodes) == 3 and not cluster.times(Drain)


def test_of_two_nodes_that_each_hold_the_floor_the_dearer_goes():
    cluster = Simulation(ONE, node_type("large", cost=3, GPU=2))
    cluster.run(4, floor=[GPU, request(GPU=2)])

    cluster.run(50, floor=[GPU])

    assert cluster.size() == {"one": 1}


def test_a_node_that_the_autoscaler_did_not_start_is_used_and_never_drained():
    cluster = Simulation(ONE)
    cluster.nodes["by hand"] = node(GPU=1)

    cluster.run(5, floor=[GPU])
    cluster.run(100, floor=[])

    assert not cluster.log


def test_a_launch_that_is_no_longer_needed_is_cancelled():
    cluster = Simulation(ONE, boot_s=25)
    cluster.run(1, waiting=[GPU])

    cluster.run(15, waiting=[])

    assert cluster.times(Terminate) == [1 + IDLE_S] and not cluster.instances


def test_refusals_pause_a_type_for_longer_each_time_and_say_why():
    cluster = Simulation(ONE)
    cluster.refuses["one"] = "exceeded quota"

    cluster.run(1000, waiting=[GPU] * 3)

    assert cluster.times(Launch) == [1, 6, 16, 36, 76, 156, 316, 616, 916]
    assert "Launches of one are paused: exceeded quota" in cluster.reasons()


def test_another_type_stands_in_for_one_that_never_starts():
    cluster = Simulation(ONE, node_type("dear", cost=2, GPU=1))
    cluster.stuck["one"] = "Unschedulable"

    cluster.run(START_S + 1, floor=[GPU])

    assert cluster.size() == {"dear": 1}
    assert "one-0 did not join in 30 s (Unschedulable)" in cluster.reasons()
    cluster.run(200)
    assert cluster.times(Launch) == [1, START_S + 1]


def test_an_agent_that_fails_at_once_is_cleared_away_and_not_restarted_in_a_loop():
    cluster = Simulation(ONE)
    cluster.run(1, waiting=[GPU])
    cluster.instances["one-0"] = Instance("one-0", ended=True, detail="exit status 1")

    cluster.run(2)

    assert not cluster.instances
    assert "one-0 ended before it joined (exit status 1)" in cluster.reasons()


def test_a_lost_node_is_ended_and_replaced_at_once():
    cluster = Simulation(node_type("one", most=1, GPU=1))
    cluster.run(5, floor=[GPU])
    del cluster.nodes["one-0"]

    cluster.run(1)

    assert list(cluster.instances) == ["one-1"]


def test_a_new_autoscaler_takes_over_running_and_starting_nodes():
    cluster = Simulation(ONE)
    cluster.run(5, floor=[GPU])
    cluster.run(1, floor=[GPU] * 2)

    cluster.restart_autoscaler()
    cluster.run(50)
    assert list(cluster.nodes) == ["one-0", "one-1"]

    cluster.run(50, floor=[])
    assert not cluster.instances


def test_the_report_tells_a_limit_from_work_that_can_never_fit():
    cluster = Simulation(node_type("one", most=1, GPU=1))

    cluster.run(5, floor=[GPU, GPU, request(GPU=2)], groups=[group("STRICT_PACK", GPU, GPU)])

    assert (
        "No room can be added for {'GPU': 1.0} (1 waiting): one is limited by max_workers"
        in cluster.reasons()
    )
    assert "No node type can hold {'GPU': 2.0}" in cluster.reasons()
    assert "No node type can hold a STRICT_PACK group of 2 bundles" in cluster.reasons()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_under_steady_demand_the_cluster_settles_within_its_limits(seed):
    rng = random.Random(seed)
    limits = {gpus: rng.randint(1, 8) for gpus in (1, 2, 4)}
    cluster = Simulation(
        *(
            node_type(f"g{n}", n + 0.3, rng.randint(0, 1), most, CPU=8 * n, GPU=n)
            for n, most in limits.items()
        )
    )
    for _ in range(3):
        kinds = [request(CPU=rng.randint(1, 9), GPU=rng.choice([0.25, 0.4, 0.6, 1, 2])) for _ in range(4)]
        cluster.run(
            4 * IDLE_S, floor=rng.choices(kinds, k=rng.randint(0, 60)), on_top=rng.choices(kinds, k=2)
        )
        settled = len(cluster.log)

        cluster.run(2 * IDLE_S)

        assert cluster.log[settled:] == []
        assert all(cluster.size()[f"g{gpus}"] <= most for gpus, most in limits.items())
