import os
import signal
from pathlib import Path

import numpy as np
import pytest

from aliquot import tune

pytestmark = pytest.mark.usefixtures("slurm_job")


@pytest.fixture
def Counter():
    class Counter(tune.Trainable):
        def setup(self, config, start=0):
            signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))  # Only the main thread may.
            self.total, self.setups = start, 1

        def step(self):
            if self.iteration == self.config.get("crash_at") and not os.path.exists("crashed"):
                Path("crashed").touch()
                os._exit(1)
            self.total += self.config.get("by", 1)
            return {"total": self.total, "done": self.iteration == 4, "timesteps_this_iter": 10}

        def save_checkpoint(self, checkpoint_dir):
            return {"total": self.total}

        def load_checkpoint(self, checkpoint):
            self.total = checkpoint["total"]

        def cleanup(self):
            Path(self.logdir, "cleaned").write_text(self.trial_id)

    return Counter


def fit(trainable, space=None, **run_config):
    return tune.Tuner(trainable, param_space=space, run_config=tune.RunConfig(verbose=0, **run_config)).fit()


def test_a_class_is_stepped_until_it_is_done_then_saved_and_cleaned_up(Counter):
    (result,) = fit(tune.with_parameters(Counter, start=100), {"by": 2})

    assert [result.metrics[name] for name in ("total", "training_iteration", "timesteps_total")] == [
        110,
        5,
        50,
    ]
    assert Path(result.path, "cleaned").read_text() == result.metrics["trial_id"]
    model = Counter()
    model.restore(result.checkpoint)
    assert model.train()["total"] == 111


@pytest.mark.parametrize(
    ("options", "saved_at"),
    [({}, []), ({"checkpoint_freq": 2}, [2]), ({"checkpoint_freq": 2, "checkpoint_at_end": True}, [2, 3])],
)
def test_a_class_is_saved_as_often_as_asked(Counter, options, saved_at):
    analysis = tune.run(Counter, stop={"training_iteration": 3}, verbose=0, **options)

    for (trial,) in (analysis.trials, tune.ExperimentAnalysis(analysis.experiment_path).trials):
        assert [r["training_iteration"] for r in trial.results if r["checkpoint_dir_name"]] == saved_at
        assert len(list(Path(trial.path).glob("checkpoint_*"))) == len(saved_at)


def test_a_large_parameter_is_shared_with_a_class_as_with_a_function():
    class Reader(tune.Trainable):
        def setup(self, config, data):
            self.data = data

        def step(self):
            return {"copied": self.data.flags.writeable, "done": True}

    for trainable in (Reader, lambda config, data: {"copied": data.flags.writeable}):
        assert fit(tune.with_parameters(trainable, data=np.zeros(10**6)))[0].metrics["copied"] is False


def test_a_retried_class_goes_on_with_its_state_and_its_counts(Counter):
    (trial,) = tune.run(Counter, config={"crash_at": 3}, checkpoint_freq=2, max_failures=1, verbose=0).trials

    names = ("total", "training_iteration", "iterations_since_restore", "timesteps_total")
    assert [[result[name] for result in trial.results] for name in names] == [
        [1, 2, 3, 4, 5],
        [1, 2, 3, 4, 5],
        [1, 2, 1, 2, 3],
        [10, 20, 30, 40, 50],
    ]


def test_a_checkpoint_may_be_files_and_a_step_may_ask_for_one():
    class Writer(tune.Trainable):
        def step(self):
            return {"should_checkpoint": self.iteration == 1}

        def save_checkpoint(self, checkpoint_dir):
            Path(checkpoint_dir, "at").write_text(str(self.iteration))

        def load_checkpoint(self, checkpoint):
            self.loaded = Path(checkpoint, "at").read_text()

    (trial,) = tune.run(Writer, stop={"training_iteration": 3}, verbose=0).trials

    (model := Writer()).restore(trial.checkpoint.path)
    assert model.loaded == "2"


@pytest.mark.parametrize(("resets", "totals"), [(True, [5, 15]), (False, [5, 10])])
def test_a_reused_actor_keeps_its_instance_only_if_that_can_be_reset(Counter, resets, totals):
    class Resetting(Counter):
        def reset_config(self, new_config):
            return resets

    options = {"reuse_actors": True, "max_concurrent_trials": 1, "verbose": 0}

    trials = tune.run(Resetting, config={"by": tune.grid_search([1, 2])}, **options).trials

    assert [(t.last_result["total"], len(t.results)) for t in trials] == [(total, 5) for total in totals]
    assert Path(trials[1].path, "cleaned").exists()


def test_a_class_may_say_what_it_needs_and_is_cleaned_up_after_an_error(Counter):
    class Failing(Counter):
        @classmethod
        def default_resource_request(cls, config):
            return tune.PlacementGroupFactory([{"GPU": config["gpus"]}])

        def step(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    (result,) = fit(Failing, {"gpus": 3})

    assert "step() must return a dict of metrics, not '4,6,7'" in str(result.error)
    assert Path(result.path, "cleaned").exists()


def test_a_class_that_cannot_be_saved_runs_unless_checkpoints_are_asked_for():
    class Plain(tune.Trainable):
        def step(self):
            return {"done": True}

    assert [(result.error, result.checkpoint) for result in fit(Plain)] == [(None, None)]
    with pytest.raises(ValueError, match="checkpoint_at_end needs Plain to have save_checkpoint"):
        fit(Plain, checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True))
    with pytest.raises(TypeError, match=r"needs a step\(\)"):
        tune.Tuner(tune.Trainable)


def test_a_stopper_that_ends_the_sweep_lets_every_class_clean_up(Counter):
    class Endless(Counter):
        def step(self):
            return {"total": 0}

    class OnceBothRun(tune.Stopper):
        def __init__(self):
            self.seen = set()

        def __call__(self, trial_id, result):
            self.seen.add(trial_id)
            return False

        def stop_all(self):
            return len(self.seen) == 2

    results = fit(Endless, {"by": tune.grid_search([1, 2])}, stop=OnceBothRun())

    assert [Path(result.path, "cleaned").exists() for result in results] == [True, True]
    assert not results.errors
