import itertools

import pytest
from optuna.samplers import BruteForceSampler, GridSampler

from aliquot import tune
from aliquot.tune.experiment import Trial
from aliquot.tune.search._searcher import Problem
from aliquot.tune.search.optuna import OptunaSearch

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

SPACE = {
    "net": {"shape": tune.choice([(1, 2), "flat"])},
    "rate": tune.quniform(0.1, 0.3, 0.1),
    "n": tune.qrandint(4, 8, 4),
}
GRID = {"net/shape": ["flat", (1, 2)], "rate": [0.1, 0.2, 0.3], "n": [4, 8]}


@pytest.fixture(params=["grid", "brute force"])
def sampler(request):
    with pytest.warns():
        return GridSampler(GRID) if request.param == "grid" else BruteForceSampler()


def drawn(sampler, samples, space=SPACE, earlier=(), **settings):
    trials = {index: Trial(index, "", *variant) for index, variant in earlier}
    return list(
        OptunaSearch(sampler=sampler, **settings)._begin(Problem(space, samples, None, None, 0, trials))
    )


def points(variants):
    return [(each.config["net"]["shape"], each.config["rate"], each.config["n"]) for _, each in variants]


@pytest.mark.parametrize("samples", [12, 50, -1])
def test_each_point_comes_once_and_then_the_search_ends(sampler, samples):
    found = points(drawn(sampler, samples))

    assert len(found) == 12 and set(found) == set(itertools.product(*GRID.values()))


def test_given_points_and_those_of_a_restored_sweep_are_not_repeated(sampler):
    given = {"points_to_evaluate": [{"net": {"shape": "flat"}, "rate": 0.3, "n": 8}]}
    first = drawn(sampler, 5, **given)
    del first[3]  # It had not started.

    both = first + drawn(sampler, -1, earlier=first, **given)

    assert points(both)[0] == ("flat", 0.3, 8)
    assert len(set(points(both))) == 12 and sorted(index for index, _ in both) == list(range(12))


@pytest.mark.parametrize(
    ("make", "domain", "message"),
    [
        (BruteForceSampler, tune.uniform(0, 1), "cannot try every value of 'x'"),
        (lambda: GridSampler({"y": [1]}), tune.choice([1, 2]), "does not match the space at 'x'"),
        (lambda: GridSampler({"x": [3]}), tune.choice([1, 2]), "does not match the space at 'x'"),
        (lambda: GridSampler({"x": [3]}), tune.uniform(0, 1), "Widen the space"),
    ],
)
def test_a_space_that_the_sampler_cannot_cover_is_refused(make, domain, message):
    with pytest.raises(ValueError, match=message):
        drawn(make(), 1, {"x": domain})
