import pytest

from aliquot._wire import queries
from aliquot._wire.specs import Needs
from tests.control.harness import Rig, amounts

CPU = amounts(CPU=1)


@pytest.fixture
def rig():
    rig = Rig(CPU=1, GPU=1)
    rig.add_node("east", {"zone": "east"}, CPU=1, GPU=1)
    rig.add_node("west", {"zone": "west"}, CPU=1, GPU=1)
    return rig


def zone(name):
    return (("zone", name),)


def places(rig, tasks, needs):
    return [leased.node for leased in rig.leases(rig.submit(tasks, needs=needs))]


def test_preferred_labels_win_while_their_node_has_room(rig):
    needs = Needs(CPU, selector=zone("in(east,west)"), preferred=zone("west"))

    assert places(rig, 3, needs) == ["west", "east"]


def test_a_preference_never_overrides_the_selector(rig):
    assert places(rig, 2, Needs(CPU, selector=zone("east"), preferred=zone("west"), near="west")) == ["east"]


def test_a_fallback_is_for_a_selector_that_no_node_meets_not_for_a_busy_node(rig):
    needs = Needs(CPU, selector=zone("north"), fallbacks=(zone("south"), zone("west"), zone("east")))

    assert places(rig, 3, needs) == ["west"]
    assert [each["selector"] for each in rig.ask(queries.Demand())["waiting"]] == [{"zone": "west"}]
    rig.add_node("north", {"zone": "north"}, CPU=2)
    assert rig.ask(queries.Demand())["waiting"] == []


def test_work_that_no_fallback_suits_is_warned_of(rig):
    assert places(rig, 1, Needs(CPU, selector=zone("north"), fallbacks=(zone("south"),))) == []

    rig.wait(5)

    (warning,) = rig.warnings()
    assert "'north'" in warning and "none of its fallbacks" in warning


@pytest.mark.parametrize("wanted", [CPU, amounts(CPU=1, GPU=1)])
def test_a_task_goes_to_its_data_while_there_is_room(rig, wanted):
    assert places(rig, 2, Needs(wanted, near="west")) == ["west", "home"]


def test_data_on_a_node_that_is_gone_does_not_hold_a_task_up(rig):
    assert places(rig, 1, Needs(CPU, near="lost")) == ["home"]


@pytest.mark.parametrize(("spills", "expected"), [(False, ["west"]), (True, ["west", "home"])])
def test_soft_affinity_leaves_a_busy_node_only_if_it_spills(rig, spills, expected):
    assert places(rig, 2, Needs(CPU, node="west", soft=True, spills=spills)) == expected
