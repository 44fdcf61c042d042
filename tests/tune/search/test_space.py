import random
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

from aliquot import tune
from aliquot.tune.search import BasicVariantGenerator
from aliquot.tune.search._searcher import Problem


def configs(space, samples=1, **settings):
    search = BasicVariantGenerator(**settings)._begin(Problem(space, samples, None, None, seed=0, earlier={}))
    found = [variant.config for _, variant in search]
    assert len(found) == search.total
    return found


def values(domain):
    return {config["x"] for config in configs({"x": domain}, samples=400)}


def test_grids_at_any_depth_are_crossed_with_the_first_name_varying_fastest():
    space = {"b": {"c": [0, tune.grid_search(["xy", "z"])]}, "a": tune.grid_search([1, 2])}

    assert [(config["a"], config["b"]["c"]) for config in configs(space)] == [
        (1, [0, "xy"]),
        (2, [0, "xy"]),
        (1, [0, "z"]),
        (2, [0, "z"]),
    ]


def test_each_sample_repeats_the_grid_with_new_random_values():
    found = configs({"a": tune.grid_search([1, 2]), "x": tune.uniform(0, 1)}, samples=3)

    assert [config["a"] for config in found] == [1, 2] * 3
    assert len({config["x"] for config in found}) == 6


def test_a_constant_grid_shares_its_random_values():
    space = {"a": tune.grid_search([1, 2]), "x": tune.uniform(0, 1)}
    x = [config["x"] for config in configs(space, samples=2, constant_grid_search=True)]

    assert x[0] == x[1] != x[2] == x[3]


def test_an_option_may_hold_a_space_of_its_own():
    sgd, adam = {"momentum": tune.grid_search([0.0, 0.9])}, {"beta": tune.choice([0.99])}

    assert [config["by"] for config in configs({"by": tune.grid_search([sgd, adam])})] == [
        {"momentum": 0.0},
        {"momentum": 0.9},
        {"beta": 0.99},
    ]


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (tune.choice(["a", None, (1, 2)]), {"a", None, (1, 2)}),
        (tune.choice(np.arange(2)), {0, 1}),
        (tune.randint(-1, 2), {-1, 0, 1}),
        (tune.lograndint(1, 4), {1, 2, 3}),
        (tune.qrandint(1, 12, 4), {4, 8, 12}),
        (tune.qlograndint(2, 8, 2), {2, 4, 6, 8}),
        (tune.quniform(0.1, 0.4, 0.1), {0.1, 0.2, 0.3, 0.4}),
        (tune.qloguniform(0.01, 0.3, 0.1), {0.1, 0.2, 0.3}),
        (tune.qrandn(5, 0.01, 0.5), {5.0}),
    ],
)
def test_a_domain_gives_exactly_its_values(domain, expected):
    assert values(domain) == expected
    assert domain.sample() in expected


def test_loguniform_gives_each_order_of_magnitude_its_share():
    drawn = values(tune.loguniform(1e-4, 1))

    assert min(drawn) >= 1e-4 and max(drawn) <= 1
    assert 170 < sum(value < 1e-2 for value in drawn) < 230


def test_sample_from_sees_the_other_values_in_any_order_and_spelling():
    space = {
        "c": tune.sample_from(lambda spec: spec.config.b + spec.config.deep.a),
        "b": tune.sample_from(lambda config: 10 * config["deep"]["a"]),
        "deep": {"a": tune.grid_search([1, 2])},
        "copy": tune.sample_from(lambda config: config["deep"]),
        "free": tune.sample_from(random.random),
        "drawn": tune.sample_from(lambda: tune.randint(3, 4)),
    }

    found = configs(space)

    assert [(c["c"], c["copy"], c["drawn"]) for c in found] == [(11, {"a": 1}, 3), (22, {"a": 2}, 3)]
    assert found[0]["free"] != found[1]["free"]


def test_containers_keep_their_types():
    Pair = namedtuple("Pair", "left right")
    one = tune.choice([1])
    (config,) = configs(
        {"t": (one, 2), "n": Pair(one, 2), "o": OrderedDict(a=one), 3: one, "3": tune.choice([4])}
    )

    assert config == {"t": (1, 2), "n": Pair(1, 2), "o": {"a": 1}, 3: 1, "3": 4}
    assert [type(config[name]) for name in "tno"] == [tuple, Pair, OrderedDict]


def test_a_name_with_a_slash_is_not_the_nested_name():
    assert configs({"a/b": tune.randint(1, 2), "a": {"b": tune.randint(5, 6)}}) == [{"a/b": 1, "a": {"b": 5}}]


def test_a_seed_repeats_a_search():
    space = {"x": tune.uniform(0, 1)}

    assert configs(space, 3, random_state=1) == configs(space, 3, random_state=1)
    assert configs(space, 3, random_state=1) != configs(space, 3, random_state=2)


def test_points_come_first_and_count_as_samples():
    space = {"a": tune.grid_search(["p", "q"]), "x": tune.randint(0, 1)}

    found = configs(space, samples=3, points_to_evaluate=[{"a": "q", "x": 8}, {"x": 9}])

    assert [(c["a"], c["x"]) for c in found] == [("q", 8), ("p", 9), ("q", 9), ("p", 0), ("q", 0)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune.uniform(2, 1), "lower bound first"),
        (lambda: tune.uniform(0, float("nan")), "upper must be finite"),
        (lambda: tune.uniform("0", 1), "lower must be a number"),
        (lambda: tune.loguniform(0, 1), "start above 0"),
        (lambda: tune.randint(3, 3), "upper bound is left out"),
        (lambda: tune.randint(0, 2.5), "whole number"),
        (lambda: tune.quniform(0.1, 0.2, 1), "No multiple of q=1"),
        (lambda: tune.qrandint(0, 5, 0), "above 0"),
        (lambda: tune.choice([]), "no values"),
        (lambda: tune.choice("adam"), "list of values"),
        (lambda: configs({"x": {"grid_search": []}}), "no values"),
        (lambda: configs({"x": tune.choice([tune.grid_search([1])])}), "grid_search inside"),
        (lambda: configs({"x": tune.sample_from(lambda c: c["x"])}), "x needs x"),
        (lambda: configs({"x": tune.choice([1])}, points_to_evaluate=[{"x": 2}]), "not one of"),
        (lambda: configs({"x": tune.choice([1])}, points_to_evaluate=[{"y": 1}]), "names 'y'"),
    ],
)
def test_a_senseless_space_is_refused_with_the_reason(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
