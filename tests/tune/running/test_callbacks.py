import csv
import json
import os
import threading
from pathlib import Path

import pytest

from aliquot import tune
from aliquot.tune.logger import CSVLoggerCallback, JsonLoggerCallback

pytestmark = pytest.mark.usefixtures("slurm_job")


@pytest.fixture
def failing_after_a_checkpoint():
    def train(config):
        if not tune.get_checkpoint():
            os.mkdir("saved")
            tune.report(loss=2, checkpoint=tune.Checkpoint.from_directory("saved"))
            raise OSError
        tune.report(loss=1, label='a,"b"\n')

    return train


@pytest.mark.parametrize(
    ("retries", "ending"),
    [
        (0, ["trial_error"]),
        (1, ["trial_recover", "trial_start", "trial_restore", "trial_result", "trial_complete"]),
    ],
)
def test_a_callback_hears_of_each_event_in_order(failing_after_a_checkpoint, retries, ending):
    heard = []
    hooks = {
        name: lambda self, name=name, **info: heard.append(name.removeprefix("on_"))
        for name in vars(tune.Callback)
        if name.startswith(("on_trial", "on_checkpoint", "on_experiment", "setup"))
    }
    options = {"max_failures": retries, "raise_on_failed_trial": False, "verbose": 0}

    tune.run(failing_after_a_checkpoint, callbacks=[type("Ear", (tune.Callback,), hooks)()], **options)

    assert heard == [
        "setup",
        "trial_start",
        "trial_result",
        "trial_save",
        "checkpoint",
        *ending,
        "experiment_end",
    ]


def test_a_callback_can_add_a_metric_and_ask_for_a_checkpoint():
    class Model(tune.Trainable):
        def step(self):
            return {"loss": 3 - self.iteration}

        def save_checkpoint(self, checkpoint_dir):
            return {}

    class Editor(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            result.update(last=result["done"], x=trial.config["x"], should_checkpoint=result["loss"] == 2)

    path = tune.run(
        Model, config={"x": 7}, stop={"training_iteration": 3}, callbacks=[Editor()], verbose=0
    ).experiment_path

    (trial,) = tune.ExperimentAnalysis(path).trials
    assert [(r["last"], r["x"], bool(r["checkpoint_dir_name"])) for r in trial.results] == [
        (False, 7, False),
        (False, 7, True),
        (True, 7, False),
    ]


def test_a_restored_sweep_has_its_callbacks_with_their_state(tmp_path, failing_after_a_checkpoint):
    class Tally(tune.Callback):
        count = 0

        def on_trial_result(self, result, **info):
            self.count = result["count"] = self.count + 1

        def get_state(self):
            return {"count": self.count}

        def set_state(self, state):
            self.count = state["count"]

    class Locked(tune.Callback):
        def __init__(self):
            self.lock = threading.Lock()

    config = tune.RunConfig("s", tmp_path, callbacks=[Locked(), Tally()], verbose=0)
    tune.Tuner(failing_after_a_checkpoint, run_config=config).fit()

    with pytest.warns(UserWarning, match="goes on without Locked"):
        tuner = tune.Tuner.restore(tmp_path / "s", failing_after_a_checkpoint, resume_errored=True)

    assert tuner.fit()[0].metrics["count"] == 2


def test_an_error_in_a_callback_ends_the_sweep_and_loses_no_result(tmp_path):
    class Broken(tune.Callback):
        def on_trial_result(self, **info):
            raise LookupError

    with pytest.raises(LookupError):
        tune.run(lambda config: {"loss": 1}, callbacks=[Broken()], name="s", storage_path=tmp_path, verbose=0)

    assert tune.ExperimentAnalysis(tmp_path / "s").trials[0].last_result["loss"] == 1


def test_the_loggers_write_each_result_into_the_trials_folder_across_a_retry(failing_after_a_checkpoint):
    loggers = [CSVLoggerCallback(), JsonLoggerCallback()]

    (trial,) = tune.run(
        failing_after_a_checkpoint, config={"kind": int}, callbacks=loggers, max_failures=1, verbose=0
    ).trials

    with open(Path(trial.path, "progress.csv"), newline="") as file:
        assert [(row["loss"], row["training_iteration"]) for row in csv.DictReader(file)] == [
            ("2", "1"),
            ("1", "2"),
        ]
    lines = Path(trial.path, "result.json").read_text().splitlines()
    assert [json.loads(line).get("label") for line in lines] == [None, 'a,"b"\n']
    assert json.loads(Path(trial.path, "params.json").read_text()) == {"kind": "int"}
