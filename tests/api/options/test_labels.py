import pytest

from aliquot._labels import matches, validate_labels, validate_selector


@pytest.mark.parametrize(
    ("expression", "selected"),
    [
        ("a", ["a"]),
        ("!a", ["b", "c", None]),
        ("in(a,b)", ["a", "b"]),
        ("in(a, b)", ["a", "b"]),
        ("!in(a,b)", ["c", None]),
    ],
)
def test_an_expression_selects_exactly_its_nodes(expression, selected):
    selector = validate_selector({"zone": expression})

    nodes = {zone: {"zone": zone} if zone else {} for zone in ("a", "b", "c", None)}

    assert [zone for zone, labels in nodes.items() if matches(selector, labels)] == selected


def test_a_node_must_meet_every_expression():
    selector = {"zone": "a", "disk": "!slow"}

    assert matches(selector, {"zone": "a", "disk": "fast"})
    assert not matches(selector, {"zone": "a", "disk": "slow"})


def test_none_is_no_labels_and_no_selector():
    assert validate_labels(None) == validate_selector(None) == {}


def test_prefixed_names_and_empty_values_are_labels():
    labels = {"ray.io/accelerator-type": "A100", "spot": ""}

    assert validate_labels(labels) == labels


@pytest.mark.parametrize("expression", ["in(a", "in()", "in(a,)", "!", "!!a", "a b", "a\n", "x" * 64])
def test_a_malformed_expression_is_refused_by_value(expression):
    with pytest.raises(ValueError, match="selector for the label 'zone'"):
        validate_selector({"zone": expression})


@pytest.mark.parametrize("labels", [{"": "a"}, {"/zone": "a"}, {"a/b/c": "a"}, {"zone": "!a"}, {"-z": "a"}])
def test_malformed_labels_are_refused(labels):
    with pytest.raises(ValueError, match="at most 63"):
        validate_labels(labels)


@pytest.mark.parametrize("labels", ["zone=a", {"rack": 3}])
def test_labels_that_are_not_strings_are_refused(labels):
    with pytest.raises(TypeError, match="strings"):
        validate_labels(labels)
