import pytest

import aliquot
from aliquot._api.options.checks import check_task_options
from aliquot._api.options.specs import _choice_of_node
from aliquot._labels import matches
from aliquot.util.scheduling_strategies import (
    DoesNotExist,
    Exists,
    In,
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    NotIn,
)


def choice(**options):
    return _choice_of_node("work", check_task_options(options))


@pytest.mark.parametrize(
    ("condition", "chosen"),
    [(In("a", "b"), "ab"), (NotIn("a"), "bcx"), (Exists(), "abc"), (DoesNotExist(), "x")],
)
def test_a_condition_chooses_nodes_by_a_label(condition, chosen):
    nodes = {"a": {"zone": "a"}, "b": {"zone": "b"}, "c": {"zone": ""}, "x": {}}
    selector = choice(scheduling_strategy=NodeLabelSchedulingStrategy({"zone": condition}))["selector"]
    assert "".join(name for name, labels in nodes.items() if matches(dict(selector), labels)) == chosen


def test_hard_conditions_bind_every_fallback_and_soft_ones_are_preferred():
    assert choice(
        scheduling_strategy=NodeLabelSchedulingStrategy({"disk": Exists()}, soft={"rack": In("1")}),
        label_selector={"zone": "a"},
        fallback_strategy=[{"label_selector": {"zone": "b"}}, {"label_selector": {}}],
    ) == {
        "selector": (("disk", "*"), ("zone", "a")),
        "fallbacks": ((("disk", "*"), ("zone", "b")), (("disk", "*"),)),
        "preferred": (("rack", "in(1)"),),
    }


def test_node_affinity_takes_an_id_object_and_may_spill():
    id = aliquot.NodeID.from_random()
    fields = choice(scheduling_strategy=NodeAffinitySchedulingStrategy(id, True, _spill_on_unavailable=True))
    assert (fields["node"], fields["soft"], fields["spills"]) == (id.hex(), True, True)


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (In, "one or more strings"),
        (lambda: NotIn(3), "one or more strings"),
        (lambda: In("a,b"), "'a,b'"),
        (lambda: NodeLabelSchedulingStrategy({}), "both be empty"),
        (lambda: NodeLabelSchedulingStrategy({"zone": "a"}), "must map labels"),
        (lambda: NodeAffinitySchedulingStrategy("n", False, _spill_on_unavailable=True), "soft=True"),
        (
            lambda: NodeAffinitySchedulingStrategy("n", False, _fail_on_unavailable=True),
            "_fail_on_unavailable",
        ),
        (lambda: aliquot.util.placement_group([{"CPU": 1}], topology_strategy={"rack": "PACK"}), "rack"),
        (
            lambda: choice(
                scheduling_strategy=NodeLabelSchedulingStrategy({"a": Exists()}), label_selector={"a": "b"}
            ),
            "Keep one",
        ),
    ],
)
def test_a_malformed_choice_is_refused(make, says):
    with pytest.raises(ValueError, match=says):
        make()
