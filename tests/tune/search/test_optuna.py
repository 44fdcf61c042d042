import math
import statistics
import sys

import pytest

from aliquot import tune
from aliquot.tune.schedulers import ASHAScheduler, MedianStoppingRule
from aliquot.tune.search import ConcurrencyLimiter
from aliquot.tune.search.optuna import OptunaSearch

pytestmark = pytest.mark.usefixtures("slurm_job")
IN_ORDER = {"metric": "loss", "mode": "min", "max_concurrent_trials": 1, "reuse_actors": True, "verbose": 0}


def test_tpe_closes_in_on_the_optimum_past_failures_and_nan():
    def train(config):
        x = config["net"]["x"]
        if x >= 8:
            raise OSError
        return {"loss": math.nan if x < -8 else abs(x - 3)}

    options = {"num_samples": 40, "search_alg": OptunaSearch(seed=0), "raise_on_failed_trial": False}

    analysis = tune.run(train, config={"net": {"x": tune.uniform(-10, 10)}}, **options, **IN_ORDER)

    late = [abs(trial.config["net"]["x"] - 3) for trial in analysis.trials[-15:]]
    assert statistics.median(late) < 2.5  # Random search would give 5.
    assert analysis.best_result["loss"] < 0.3


def test_optuna_draws_from_every_bounded_domain_after_the_given_points():
    space = {
        "by": tune.choice([{"kind": int, "q": tune.qloguniform(0.1, 1, 0.5)}, (1, 2)]),
        "n": tune.qrandint(2, 6, 2),
        "k": tune.lograndint(1, 3),
        "twice": tune.sample_from(lambda config: 2 * config["n"]),
    }
    search = ConcurrencyLimiter(OptunaSearch(seed=0, points_to_evaluate=[{"by": (1, 2), "n": 6}]), 1)

    trials = tune.run(
        lambda c: {"loss": 0}, config=space, num_samples=20, search_alg=search, **IN_ORDER
    ).trials

    configs = [trial.config for trial in trials]
    assert (configs[0]["by"], configs[0]["n"]) == ((1, 2), 6)
    assert {(c["n"], c["twice"]) for c in configs} == {(2, 4), (4, 8), (6, 12)}
    assert {c["k"] for c in configs} == {1, 2}
    assert {tuple(c["by"].values()) for c in configs if c["by"] != (1, 2)} == {(int, 0.5), (int, 1.0)}


def test_a_resumed_search_repeats_no_config():
    def sweep(samples):
        options = {"search_alg": OptunaSearch(seed=0), "name": "s", "resume": "AUTO", **IN_ORDER}
        analysis = tune.run(
            lambda c: {"loss": c["x"]}, config={"x": tune.uniform(0, 1)}, num_samples=samples, **options
        )
        return [trial.config["x"] for trial in analysis.trials]

    first, both = sweep(3), sweep(6)

    assert both[:3] == first and len(set(both)) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search_alg": OptunaSearch()}, "OptunaSearch needs to know what is better"),
        ({"scheduler": ASHAScheduler()}, "ASHAScheduler needs to know what is better"),
        ({"search_alg": OptunaSearch(), "config": {"x": tune.grid_search([1])}}, "Use tune.choice"),
        ({"search_alg": OptunaSearch(), "config": {"x": tune.randn()}}, "needs bounds"),
    ],
)
def test_what_optuna_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tune.run(lambda config: 1, **options)


def test_only_optunas_parts_need_the_extra(monkeypatch):
    for package in ("optuna", "pandas"):
        monkeypatch.setitem(sys.modules, package, None)

    assert tune.run(lambda c: c["x"], config={"x": tune.grid_search([2, 1])}, mode="min").best_config == {
        "x": 1
    }
    for part in (OptunaSearch, ASHAScheduler, MedianStoppingRule):
        with pytest.raises(ImportError, match=r"pip install 'aliquot\[tune\]'"):
            part()
