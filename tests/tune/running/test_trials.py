import datetime
import itertools
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from aliquot import tune

pytestmark = pytest.mark.usefixtures("slurm_job")


def fit(train, space=None, tune_config=None, **run_config):
    run_config = tune.RunConfig(verbose=0, **run_config)
    return tune.Tuner(train, param_space=space, tune_config=tune_config, run_config=run_config).fit()


def counting(losses, crash_at=()):
    """A trial that checkpoints each even step, and crashes once at each of the given steps."""

    def train(config):
        checkpoint = tune.get_checkpoint()
        first = int(Path(checkpoint.path, "step").read_text()) + 1 if checkpoint else 0
        for step in range(first, len(losses)):
            if step in crash_at and not os.path.exists(f"crashed at {step}"):
                Path(f"crashed at {step}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                saved = None if step % 2 else tune.Checkpoint.from_directory(folder)
                tune.report({"step": step, "first": first, "loss": losses[step]}, checkpoint=saved)

    return train


def step_of(checkpoint):
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "step").read_text())


def test_the_best_of_a_grid_is_found():
    def train(config):
        tune.report({"val": {"loss": (config["x"] - 2) ** 2}})

    space = {"x": tune.grid_search([0, 1, 2, 3])}

    results = fit(train, space, tune.TuneConfig(metric="val/loss", mode="min"))

    assert results.get_best_result().config == {"x": 2}
    assert results.get_best_result(mode="max").metrics["val"] == {"loss": 4}
    assert results.get_dataframe()[["config/x", "val/loss"]].values.tolist() == [
        [0, 4],
        [1, 1],
        [2, 0],
        [3, 1],
    ]


def test_results_come_as_dicts_keywords_yields_and_returns():
    def train(config):
        tune.report({"a": 1})
        tune.report(a=2)
        yield {"a": 3}

    (trial,) = tune.run(train, verbose=0).trials

    assert [(r["a"], r["training_iteration"], r["done"]) for r in trial.results] == [
        (1, 1, False),
        (2, 2, False),
        (3, 3, True),
    ]
    assert tune.run(lambda c: c["x"], config={"x": tune.grid_search([1, 5])}, mode="max").best_config == {
        "x": 5
    }


def test_reported_values_are_the_same_in_memory_and_on_disk():
    def train(config):
        tune.report(
            a=np.float32(0.5), b=np.arange(2), c=(np.bool_(True),), d=Path("/x"), e="é\n\ud800", f=2**70
        )

    analysis = tune.run(train, verbose=0)

    result = analysis.trials[0].last_result
    assert [result[name] for name in "abcdef"] == [0.5, [0, 1], [True], "/x", "é\n\ud800", 2**70]
    assert tune.ExperimentAnalysis(analysis.experiment_path).trials[0].last_result == result


def test_parameters_and_resources_wrap_in_either_order():
    def train(config, data, scale):
        return {"sum": data.sum() * scale, "cpus": os.environ["OMP_NUM_THREADS"]}

    inner = tune.with_resources(tune.with_parameters(train, scale=2), {"cpu": 3})

    (result,) = fit(tune.with_parameters(inner, data=np.ones(100_000)))

    assert (result.metrics["sum"], result.metrics["cpus"]) == (200_000, "3")


@pytest.mark.parametrize(
    "stop",
    [{"training_iteration": 3}, {"time_total_s": 999, "n": 2}, lambda trial_id, result: result["n"] == 2],
)
def test_a_stopped_trial_takes_no_further_step_and_cleans_up(stop):
    def train(config):
        try:
            for n in itertools.count():
                tune.report(n=n)
        finally:
            Path("last").write_text(str(n))

    (result,) = fit(train, stop=stop)

    assert (result.metrics["n"], result.error, Path(result.path, "last").read_text()) == (2, None, "2")


def test_a_stopper_can_end_an_endless_sweep():
    class AfterFive(tune.Stopper):
        seen = 0

        def stop_all(self):
            self.seen += 1
            return self.seen == 5

    results = fit(lambda config: 1, tune_config=tune.TuneConfig(num_samples=-1), stop=AfterFive())

    assert sum(bool(result.metrics) for result in results) == 5


def test_the_time_budget_ends_a_trial_that_never_reports():
    budget = tune.TuneConfig(time_budget_s=datetime.timedelta(seconds=0.3))

    results = fit(lambda config: threading.Event().wait(), tune_config=budget)

    assert results.num_terminated == len(results) and not results.errors


def test_a_failed_trial_keeps_its_traceback_and_stops_no_other():
    def train(config):
        return {"y": 1 / config["x"]}

    results = fit(train, {"x": tune.grid_search([1, 0, 2])})

    assert [result.metrics.get("y") for result in results] == [1, None, 0.5]
    assert isinstance(results[1].error, ZeroDivisionError) and results.num_errors == 1
    stored = tune.ExperimentAnalysis(results.experiment_path).trials[1].error
    for text in (str(results[1].error), str(stored), Path(results[1].path, "error.txt").read_text()):
        assert 'return {"y": 1 / config["x"]}' in text


def test_run_raises_for_a_failed_trial_after_the_others_have_finished(tmp_path):
    with pytest.raises(tune.TuneError, match="1 of 2 trials failed") as raised:
        tune.run(
            lambda c: 1 / c["x"], config={"x": tune.grid_search([0, 1])}, storage_path=tmp_path, name="s"
        )

    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert [trial.status for trial in tune.ExperimentAnalysis(tmp_path / "s").trials] == [
        "ERROR",
        "TERMINATED",
    ]


@pytest.mark.parametrize(("code", "errors"), [(0, 0), (3, 1)])
def test_sys_exit_ends_a_trial_by_its_code(code, errors):
    assert fit(lambda config: sys.exit(code)).num_errors == errors


def test_a_retry_goes_on_from_the_last_checkpoint():
    (result,) = fit(counting([0] * 6, crash_at=(2, 5)), failure_config=tune.FailureConfig(max_failures=2))

    history = result.metrics_dataframe
    assert result.error is None
    assert history["step"].tolist() == [0, 1, 2, 3, 4, 5] == (history["training_iteration"] - 1).tolist()
    assert history["first"].tolist() == [0, 1, 1, 1, 1, 5]


def test_retries_end_at_max_failures():
    (result,) = fit(counting([0] * 6, crash_at=(2, 5)), failure_config=tune.FailureConfig(max_failures=1))

    assert result.error is not None and step_of(result.checkpoint) == 4


def test_fail_fast_starts_nothing_after_a_failure():
    one_by_one = tune.TuneConfig(num_samples=5, max_concurrent_trials=1)

    assert len(fit(lambda c: 1 / 0, None, one_by_one, failure_config=tune.FailureConfig(fail_fast=True))) == 1
    with pytest.raises(ZeroDivisionError):
        fit(lambda c: 1 / 0, None, one_by_one, failure_config=tune.FailureConfig(fail_fast="raise"))


@pytest.mark.parametrize(("metric", "kept"), [(None, [6, 8]), ("loss", [2, 4, 8])])
def test_only_the_best_checkpoints_and_the_newest_are_kept(metric, kept):
    keep = tune.CheckpointConfig(2, metric, "min")

    (result,) = fit(counting([float("nan"), 0, 2, 0, 1, 0, 5, 0, 9]), checkpoint_config=keep)

    assert [step_of(checkpoint) for checkpoint, _ in result.best_checkpoints] == kept
    assert len(os.listdir(result.path)) == len(kept)
    assert step_of(result.get_best_checkpoint("loss", "min")) == (4 if metric else 6)


def test_a_checkpoint_that_would_be_copied_into_itself_is_refused():
    (result,) = fit(lambda config: tune.report({}, checkpoint=tune.Checkpoint.from_directory(".")))

    assert "a folder of its own" in str(result.error)


def test_a_trial_knows_its_names_and_works_in_its_own_folder(tmp_path):
    def train(config):
        context = tune.get_context()
        return {
            "facts": [
                context.get_trial_name(),
                context.get_experiment_name(),
                context.get_trial_dir(),
                os.getcwd(),
            ]
        }

    names = tune.TuneConfig(
        trial_name_creator=lambda t: f"x={t.config['x']}", trial_dirname_creator=lambda t: "d"
    )

    (result,) = fit(train, {"x": 1}, names, name="s", storage_path=tmp_path)

    assert result.metrics["facts"] == ["x=1", "s", str(tmp_path / "s" / "d"), str(tmp_path / "s" / "d")]


@pytest.mark.parametrize("options", [{"metric": "los"}, {"stop": {"los": 1}}])
def test_a_misspelt_metric_is_pointed_out(options):
    with pytest.warns(UserWarning, match="Did you mean 'loss'"):
        tune.run(lambda config: {"loss": 1}, verbose=0, **options)


def test_a_trials_function_can_be_called_directly():
    with pytest.warns(UserWarning, match="outside a trial"):
        tune.with_resources(counting([0]), {"cpu": 1})({})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_sample": 2}, "Did you mean 'num_samples'"),
        ({"num_samples": 1.5}, "whole number"),
        ({"mode": "minimum"}, "'min' or 'max'"),
        ({"callbacks": [print]}, "an instance of a Callback"),
        ({"progress_reporter": tune.CLIReporter}, "must be a ProgressReporter"),
        ({"checkpoint_freq": 2}, "is for a Trainable"),
        ({"log_to_file": True}, "does not support log_to_file"),
        ({"storage_path": "s3://bucket"}, "only to folders"),
        ({"stop": {"loss": "1"}}, r"stop\['loss'\] must be a number"),
        ({"config": {"x": threading.Lock()}}, "param_space cannot be stored"),
        ({"resources_per_trial": {"cpu": 1, "CPU": 2}}, "names CPU twice"),
        ({"resume": True}, "needs name="),
    ],
)
def test_a_bad_option_is_refused_by_name_before_anything_is_written(home, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tune.run(lambda config: 1, **options)

    assert not list(home.iterdir())


@pytest.mark.parametrize(("trainable", "message"), [(dict, "plain function"), (lambda: 1, "just a config")])
def test_what_cannot_be_a_trainable_is_refused(trainable, message):
    with pytest.raises(TypeError, match=message):
        tune.Tuner(trainable)


@pytest.mark.parametrize(
    ("stop", "message"),
    [(lambda result: True, r"must take \(trial_id, result\)"), (tune.Stopper, r"an instance: Stopper\(\)")],
)
def test_a_stop_that_cannot_be_called_is_refused_before_any_trial_starts(stop, message):
    with pytest.raises(TypeError, match=message):
        tune.RunConfig(stop=stop)
