import math

import pytest

from aliquot import tune
from aliquot.tune.schedulers import ASHAScheduler, MedianStoppingRule

pytestmark = pytest.mark.usefixtures("slurm_job")
IN_ORDER = {"metric": "loss", "mode": "min", "max_concurrent_trials": 1, "reuse_actors": True, "verbose": 0}


def lengths(scheduler, losses, **options):
    def train(config):
        for _ in range(10):
            tune.report(loss=config["loss"])

    space = {"loss": tune.grid_search(losses)}
    return [
        len(t.results)
        for t in tune.run(train, config=space, scheduler=scheduler, **IN_ORDER | options).trials
    ]


def test_asha_stops_poor_trials_at_a_rung_and_the_rest_at_max_t():
    asha = ASHAScheduler(max_t=8, grace_period=2, reduction_factor=2)

    assert lengths(asha, [3, 5, 1, math.nan, 4]) == [8, 2, 8, 2, 2]
    assert lengths(asha, [3, 5, 1], mode="max") == [8, 8, 2]


def test_a_later_bracket_has_a_longer_grace_period():
    asha = ASHAScheduler(max_t=8, reduction_factor=3, brackets=2, stop_last_trials=False)

    assert lengths(asha, [1, 1, 2, 2]) == [10, 10, 1, 3]


def test_the_median_rule_waits_for_enough_trials_and_for_its_grace_period():
    by_steps = MedianStoppingRule("training_iteration", grace_period=4, min_samples_required=3)

    assert lengths(by_steps, [1, 3, 5, 4, 2]) == [10, 10, 10, 4, 10]
    assert lengths(MedianStoppingRule(grace_period=0, min_samples_required=1), [1, 2]) == [10, 1]


def test_a_resumed_scheduler_remembers_the_earlier_trials():
    asha = ASHAScheduler(max_t=8, reduction_factor=2)

    assert lengths(asha, [1], name="s") == [8]
    assert lengths(asha, [1, 2], name="s", resume=True) == [8, 1]
