"""Demand and plans from a live runtime."""

import os
import subprocess
import sys

import pytest

import aliquot
from aliquot._client.queries import ask
from aliquot._wire import queries
from aliquot.autoscaler import sdk
from aliquot.autoscaler._planner import make_plan, offers_for
from aliquot.autoscaler._state import read_demand, read_nodes
from aliquot.util import placement_group, remove_placement_group
from tests.autoscaler.world import node_type
from tests.support import eventually

SMALL = [{"CPU": 0.1}, {"CPU": 0.1}]
FIFTH = node_type("fifth", CPU=0.2)


@aliquot.remote
class Actor:
    def ping(self):
        return True


@pytest.fixture
def full_node(runtime):
    filler = Actor.options(num_cpus=4, num_gpus=4).remote()
    aliquot.get(filler.ping.remote())
    yield
    sdk.request_resources()
    aliquot.kill(filler)


def launch(*node_types):
    reply = ask(queries.Demand())
    return make_plan(read_nodes(reply), read_demand(reply), offers_for(node_types, {})).launch


@pytest.mark.parametrize("request_first", [False, True])
@pytest.mark.parametrize(
    ("additive", "both", "request_alone"), [(False, {"fifth": 1}, {}), (True, {"fifth": 2}, {"fifth": 1})]
)
def test_the_plan_ignores_the_order_of_calls_and_forgets_a_killed_actor(
    full_node, request_first, additive, both, request_alone
):
    if request_first:
        sdk.request_resources(bundles=SMALL, additive=additive)
    actor = Actor.options(num_cpus=0.2).remote()
    if not request_first:
        sdk.request_resources(bundles=SMALL, additive=additive)
    eventually(lambda: sdk.demand() == sdk.Demand(waiting=[{"CPU": 0.2}], requested=SMALL))
    assert launch(FIFTH) == both

    aliquot.kill(actor)

    assert sdk.demand() == sdk.Demand(waiting=[], requested=SMALL)
    assert launch(FIFTH) == request_alone


def test_waiting_tasks_and_bundles_are_demand_until_they_are_cancelled(full_node):
    tasks = [aliquot.remote(num_gpus=0.6)(lambda: None).remote() for _ in range(2)]
    group = placement_group([{"GPU": 0.6}])
    eventually(lambda: sdk.demand().waiting == [{"CPU": 1, "GPU": 0.6}] * 2 + [{"GPU": 0.6}])
    assert launch(node_type("one", CPU=4, GPU=1)) == {"one": 3}

    for task in tasks:
        aliquot.cancel(task)
    remove_placement_group(group)

    eventually(lambda: not sdk.demand().waiting)


def test_a_request_replaces_the_last_and_keeps_its_selectors(full_node):
    sdk.request_resources(num_cpus=100)
    sdk.request_resources(1, [{"GPU": 1}], [{"zone": "b"}])

    assert sdk.demand().requested == [{"CPU": 1}, {"GPU": 1}]
    assert launch(node_type("a", GPU=1), node_type("b", cost=2, labels={"zone": "b"}, GPU=1)) == {"b": 1}


def test_requests_of_two_drivers_add_up_and_one_lapses_when_its_driver_is_killed(full_node):
    sdk.request_resources(num_cpus=1)
    script = "import aliquot.autoscaler.sdk as sdk; sdk.request_resources(2); input()"
    environment = {**os.environ, "ALIQUOT_ADDRESS": aliquot.get_runtime_context().gcs_address}
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, env=environment) as other:
        eventually(lambda: len(sdk.demand().requested) == 3)

        other.kill()

    eventually(lambda: len(sdk.demand().requested) == 1)


def test_a_short_task_leaves_a_mark_on_its_node(runtime):
    (before,) = read_nodes(ask(queries.Demand()))

    aliquot.get(aliquot.remote(lambda: None).remote())

    assert read_nodes(ask(queries.Demand()))[0].uses > before.uses


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_cpus": 1.5}, "num_cpus must be an int"),
        ({"num_cpus": -1}, "between 0 and 100000"),
        ({"num_cpus": 10**12}, "between 0 and 100000"),
        ({"bundles": [{"GPU": "1"}]}, r"bundles\[0\]\['GPU'\]"),
        ({"bundles": SMALL, "bundle_label_selectors": [{}]}, "one selector for each of the 2"),
        ({"additive": "no"}, "additive must be True or False"),
    ],
)
def test_a_bad_request_is_refused_and_the_last_one_stands(runtime, arguments, message):
    sdk.request_resources(bundles=SMALL)

    with pytest.raises((TypeError, ValueError), match=message):
        sdk.request_resources(**arguments)

    assert sdk.demand().requested == SMALL
    sdk.request_resources()


def test_importing_the_sdk_loads_no_extra():
    script = "import sys, aliquot.autoscaler.sdk; print({'numpy', 'highspy', 'yaml'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
