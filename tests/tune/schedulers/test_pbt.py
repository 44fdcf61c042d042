import json
import math
import random
import tempfile
from pathlib import Path

import pytest

from aliquot import tune
from aliquot.tune.schedulers import PopulationBasedTraining
from aliquot.tune.search.optuna import OptunaSearch

pytestmark = pytest.mark.usefixtures("slurm_job")


def climbing(kind):
    """Six steps, each of which adds the config's rate to a height."""

    def climb(config):
        saved = tune.get_checkpoint()
        heights = json.loads(Path(saved.path, "heights").read_text()) if saved else [0]
        while len(heights) <= 6:
            heights.append(heights[-1] + config["rate"])
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "heights").write_text(json.dumps(heights))
                tune.report(height=heights[-1], checkpoint=tune.Checkpoint.from_directory(folder))

    class Climber(tune.Trainable):
        height = 0

        def step(self):
            self.height += self.config["rate"]
            return {"height": self.height}

        def save_checkpoint(self, checkpoint_dir):
            return {"height": self.height}

        def load_checkpoint(self, checkpoint):
            self.height = checkpoint["height"]

    return climb if kind == "function" else Climber


def doubling(**options):
    settings = {"hyperparam_mutations": {"rate": tune.uniform(0, 1)}, "perturbation_factors": (2, 2)}
    return PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, resample_probability=0, **settings | options
    )


def run(trainable, scheduler, rates=(1, 10), fixed=None, **options):
    usual = {"metric": "height", "mode": "max", "stop": {"training_iteration": 6}, "verbose": 0}
    space = {"rate": tune.grid_search(rates), **(fixed or {})}
    return tune.run(trainable, config=space, scheduler=scheduler, **usual | options)


def heights(trial):
    return [result["height"] for result in trial.results]


@pytest.mark.parametrize("kind", ["function", "class"])
@pytest.mark.parametrize("options", [{}, {"resources_per_trial": {"gpu": 3}, "reuse_actors": True}])
def test_in_step_the_worst_trial_goes_on_from_the_best_with_a_mutated_config(kind, options):
    slow, fast = run(climbing(kind), doubling(synch=True), **options).trials

    assert heights(slow) == [1, 2, 40, 60, 80, 100]
    assert heights(fast) == [10, 20, 30, 40, 100, 140]
    assert [result["config"]["rate"] for result in fast.results] == [10, 10, 10, 10, 40, 40]


@pytest.mark.parametrize("kind", ["function", "class"])
def test_trials_that_do_not_fit_together_take_turns(kind):
    keep_one = tune.CheckpointConfig(num_to_keep=1)

    fast, slow = run(
        climbing(kind), doubling(), (10, 1), max_concurrent_trials=1, checkpoint_config=keep_one
    ).trials

    # The fast one is compared first each time, when the slow one's score is still the older and lower.
    assert heights(fast) == [10, 20, 30, 40, 50, 60]
    assert heights(slow) == [1, 2, 40, 60, 80, 100]
    assert len(list(Path(slow.path).glob("checkpoint_*"))) == 1


def test_a_diverged_trial_is_replaced_and_nothing_is_compared_during_the_burn_in():
    lost, _ = run(climbing("class"), doubling(synch=True, burn_in_period=4), (math.nan, 1)).trials

    assert all(map(math.isnan, heights(lost)[:4])) and heights(lost)[4:] == [6, 8]


def test_the_others_go_on_when_one_that_they_wait_for_fails():
    def climb_or_fail(config, climb=climbing("function")):  # noqa: B008
        if not config["rate"]:
            raise OSError
        climb(config)

    options = {"max_concurrent_trials": 1, "raise_on_failed_trial": False}

    trials = run(climb_or_fail, doubling(synch=True), (1, 10, 0), **options).trials

    assert [trial.last_result.get("height") for trial in trials] == [100, 140, None]


def test_a_sweep_cut_after_an_exploit_goes_on_with_the_exact_config_and_the_copied_checkpoint(tmp_path):
    def explore(config):
        del config["net"]["old"]
        config["net"]["old"] = config["net"]["shape"] = (config["rate"], int)
        return config

    fixed = {"net": {"old": None, "data": b"x" * 5000}}
    run(
        climbing("class"),
        doubling(synch=True, custom_explore_fn=explore),
        fixed=fixed,
        name="s",
        storage_path=tmp_path,
    )
    lines = (path := tmp_path / "s" / "results.jsonl").read_text().splitlines(keepends=True)
    exploit = next(line for line in lines if '"exploit"' in line)
    path.write_text("".join(lines[: lines.index(exploit) + 1]))

    slow, fast = tune.Tuner.restore(tmp_path / "s", climbing("class")).fit()

    assert slow.config == {"rate": 20, "net": {"old": (20, int), "shape": (20, int), "data": b"x" * 5000}}
    assert (slow.metrics["height"], fast.metrics["height"]) == (100, 140)
    assert len(exploit) < 1500


def test_each_kind_of_value_is_mutated_in_its_own_way():
    mutations = {
        "size": [8, 16, 32, 64],
        "act": tune.choice(["a", "b"]),
        "net": {"depth": tune.randint(1, 3)},
    }
    mutations["rate"] = lambda: 0.5
    config = {"size": 16, "act": "a", "net": {"depth": 10, "fixed": 1}, "rate": 1.0}

    def explored(resample_probability):
        scheduler = PopulationBasedTraining(
            hyperparam_mutations=mutations, resample_probability=resample_probability
        )
        found = [scheduler._explore(config, random.Random(seed)) for seed in range(40)]
        return [{c[name] for c in found} for name in ("size", "act", "rate")], {
            c["net"]["depth"] for c in found
        }

    assert explored(0) == ([{8, 32}, {"a", "b"}, {0.8, 1.2}], {8, 12})
    assert explored(1) == ([{8, 16, 32, 64}, {"a", "b"}, {0.5}], {1, 2})
    assert config["net"] == {"depth": 10, "fixed": 1}


def test_a_key_that_the_space_lacks_starts_from_its_mutation_and_no_checkpoint_is_pointed_out():
    scheduler = doubling(hyperparam_mutations={"rate": [5], "net": {"depth": lambda: 3}, "act": ["relu"]})

    with pytest.warns(UserWarning, match="without a checkpoint"):
        (trial,) = run(lambda config: {"height": 1}, scheduler, rates=[1]).trials

    assert trial.config == {"rate": 1, "net": {"depth": 3}, "act": "relu"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PopulationBasedTraining(), "needs hyperparam_mutations"),
        (lambda: doubling(hyperparam_mutations={"rate": 1}), r"\['rate'\] must be a list"),
        (lambda: doubling(quantile_fraction=0.6), "0.5 or less"),
        (lambda: tune.TuneConfig(scheduler=doubling(), num_samples=-1), "cannot be -1"),
        (lambda: tune.TuneConfig(scheduler=doubling(), search_alg=OptunaSearch()), "takes no search_alg"),
        (lambda: run(lambda config: {"hight": 1}, doubling()), "needs a number as 'height'"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        make()
