import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from aliquot import tune

pytestmark = pytest.mark.usefixtures("slurm_job")

# Trials 0 to 2 finish. Until the file "go" exists, 3 and 4 stall after a checkpoint and a further result.
TRAIN = """
import os, tempfile, time

def train(config):
    first = 1 if tune.get_checkpoint() else 0
    with open(f"{folder}/runs", "a") as runs:
        print(config["x"], first, file=runs)
    for step in range(first, 3):
        with tempfile.TemporaryDirectory() as saved:
            tune.report({"step": step}, checkpoint=None if step else tune.Checkpoint.from_directory(saved))
        if step == 1 and config["x"] >= 3 and not os.path.exists(f"{folder}/go"):
            open(f"{folder}/stalled{config['x']}", "w").close()
            time.sleep(600)
"""
SWEEP = """
import sys
import ray
from ray import tune

folder = sys.argv[1]
ray.init(num_cpus=2)
space = {"x": tune.grid_search(range(7))}
tuner = tune.Tuner(train, param_space=space, run_config=tune.RunConfig("sweep", folder))
print("finished", tuner.fit().num_terminated)
"""


def sweep(tmp_path, train, space, **options):
    return tune.run(train, config=space, storage_path=tmp_path, name="s", verbose=0, **options)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_after_a_signal_no_finished_trial_is_lost_or_run_again(tmp_path, ending):
    (tmp_path / "sweep.py").write_text(TRAIN + SWEEP)
    command = [sys.executable, "-m", "aliquot", "run", str(tmp_path / "sweep.py"), str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as driver:
        try:
            while not all((tmp_path / f"stalled{x}").exists() for x in (3, 4)):
                assert driver.poll() is None
                time.sleep(0.01)
            with pytest.raises(tune.TuneError, match="Another process is running"):
                tune.Tuner.restore(tmp_path / "sweep", lambda config: 1).fit()
        finally:
            os.killpg(driver.pid, ending)
        assert ("finished 3" in driver.communicate()[0]) == (ending == signal.SIGINT)
    with open(tmp_path / "sweep" / "results.jsonl", "a") as results:
        results.write('{"event": "resu')
    (tmp_path / "go").touch()
    assert tune.Tuner.can_restore(tmp_path / "sweep")

    exec(TRAIN, script := {"folder": tmp_path, "tune": tune})
    assert tune.Tuner.restore(tmp_path / "sweep", script["train"]).fit().num_terminated == 7

    runs = Counter((tmp_path / "runs").read_text().splitlines())
    assert runs == Counter([*(f"{x} 0" for x in range(7)), "3 1", "4 1"])
    trials = tune.ExperimentAnalysis(tmp_path / "sweep").trials
    assert [[result["step"] for result in trial.results] for trial in trials] == [[0, 1, 2]] * 7


def test_a_sweep_cut_after_any_record_ends_with_the_same_trials(tmp_path):
    def train(config):
        tune.report(y=config["x"])

    whole = sweep(tmp_path, train, {"x": tune.uniform(0, 1)}, num_samples=3)
    path = tmp_path / "s" / "results.jsonl"
    lines = path.read_text().splitlines(keepends=True)

    for count in range(1, len(lines) + 1):
        path.write_text("".join(lines[:count]))
        results = tune.Tuner.restore(tmp_path / "s", train).fit()

        assert [result.metrics["y"] for result in results] == [trial.config["x"] for trial in whole.trials]
        assert [result.metrics["training_iteration"] for result in results] == [1, 1, 1]


def test_a_restored_config_is_exact(tmp_path):
    space = {
        "shape": tune.choice([(1, 2)]),
        "kind": int,
        5: tune.sample_from(lambda: {b"raw"}),
        "nan": float("nan"),
    }
    sweep(tmp_path, lambda config: 1, space)

    (result,) = tune.Tuner.restore(tmp_path / "s", lambda config: 1).get_results()

    assert [result.config[key] for key in ("shape", "kind", 5)] == [(1, 2), int, {b"raw"}]
    assert result.metrics["config"] is result.config


def test_a_moved_folder_is_restored_in_its_new_place(tmp_path):
    sweep(tmp_path, lambda config: 1, {})
    (tmp_path / "s").rename(tmp_path / "moved")

    (result,) = tune.Tuner.restore(tmp_path / "moved", lambda config: 1).fit()

    assert Path(result.path).parent == tmp_path / "moved" and not (tmp_path / "s").exists()


@pytest.mark.parametrize("changed", [{"x": tune.grid_search([2, 1])}, {"x": tune.grid_search([1])}, {"y": 1}])
def test_a_changed_space_is_refused(tmp_path, changed):
    sweep(tmp_path, lambda config: 1, {"x": tune.grid_search([1, 2])})

    with pytest.raises(tune.TuneError, match="search space has changed"):
        tune.Tuner.restore(tmp_path / "s", lambda config: 1, param_space=changed)


@pytest.mark.parametrize(
    ("options", "resumed"), [({}, None), ({"resume_errored": True}, True), ({"restart_errored": True}, False)]
)
def test_a_failed_trial_runs_again_only_when_asked(tmp_path, options, resumed):
    def broken(config):
        os.mkdir("saved")
        tune.report({}, checkpoint=tune.Checkpoint.from_directory("saved"))
        raise OSError

    sweep(tmp_path, broken, {}, raise_on_failed_trial=False)

    def mended(config):
        return {"resumed": tune.get_checkpoint() is not None}

    (result,) = tune.Tuner.restore(tmp_path / "s", mended, **options).fit()

    assert result.metrics.get("resumed") is resumed
    assert (result.error is None) == bool(options)


@pytest.mark.parametrize(("last", "errors"), [([], 0), ([{"event": "finish", "time": 0}], 1)])
def test_a_trial_that_died_just_before_its_driver_counts_as_interrupted(tmp_path, last, errors):
    sweep(tmp_path, lambda config: os._exit(1), {}, raise_on_failed_trial=False)
    path = tmp_path / "s" / "results.jsonl"
    path.write_text("\n".join([*path.read_text().splitlines()[:-1], *map(json.dumps, last)]))

    assert tune.Tuner.restore(tmp_path / "s", lambda config: 1).fit().num_errors == errors


def test_a_new_sweep_under_an_old_name_sets_the_old_results_aside(tmp_path):
    sweep(tmp_path, lambda config: {"run": 1}, {})

    with pytest.warns(UserWarning, match="already held a sweep"):
        new = sweep(tmp_path, lambda config: {"run": 2}, {})

    (aside,) = (tmp_path / "s").glob("results-*.jsonl")
    assert tune.Tuner.restore(aside, lambda config: 1).get_results()[0].metrics["run"] == 1
    assert [trial.last_result["run"] for trial in new.trials] == [2]


@pytest.mark.parametrize("resources", [{"gpu": 3}, lambda config: {"gpu": 3}])
def test_a_restored_sweep_keeps_its_gpus_unless_it_is_given_other_resources(tmp_path, resources):
    def visible(config):
        raise RuntimeError(f"sees [{os.environ['CUDA_VISIBLE_DEVICES']}]")

    def error_on_restoring(trainable):
        return str(tune.Tuner.restore(tmp_path / "s", trainable, restart_errored=True).fit()[0].error)

    sweep(tmp_path, visible, {}, resources_per_trial=resources, raise_on_failed_trial=False)

    assert "sees [4,6,7]" in error_on_restoring(visible)
    assert "sees []" in error_on_restoring(tune.with_resources(visible, {"cpu": 1}))


def test_a_resumed_sweep_is_ranked_by_the_metric_and_mode_in_the_call(tmp_path):
    space = {"x": tune.grid_search([1, 2])}
    sweep(tmp_path, lambda config: dict(config), space, metric="x", mode="min")

    resumed = sweep(tmp_path, lambda config: dict(config), space, metric="x", mode="max", resume=True)

    assert resumed.best_config == {"x": 2}
