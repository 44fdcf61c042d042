"""Folders that earlier releases wrote. They are never edited: a new version gets new samples."""

import datetime
import shutil
from pathlib import Path

import pytest

from aliquot import tune


@pytest.fixture
def sample(tmp_path):
    return lambda name: shutil.copytree(Path(__file__).parent / "samples" / name, tmp_path / "sweep")


def go_on(config):
    checkpoint = tune.get_checkpoint()
    first = int(Path(checkpoint.path, "step").read_text()) + 1 if checkpoint else 0
    for step in range(first, 9):
        tune.report(loss=0.5, step=step, first=first)


def test_a_killed_sweep_of_version_1_goes_on_with_its_searcher_scheduler_and_checkpoint(sample, slurm_job):
    folder = sample("version-1/killed")

    results = tune.Tuner.restore(folder, go_on).fit()

    assert results[0].config == {"lr": 0.01567667719550607, "net": {"shape": (1, 2), "depth": 3}}
    assert [result.metrics.get("first") for result in results] == [None, None, 1, 0]
    assert [result.metrics["training_iteration"] for result in results] == [4, 3, 4, 4]  # ASHA's max_t is 4.
    assert len({result.config["lr"] for result in results}) == 4
    trials = tune.ExperimentAnalysis(folder).trials
    assert [result["step"] for result in trials[2].results] == [0, 1, 2, 3]
    assert trials[3].devices[0]["gpu_ids"][0] in "467"


def test_every_class_in_the_settings_of_version_1_still_loads(sample):
    tuner = tune.Tuner.restore(sample("version-1/finished"), go_on)

    done, failed = tuner.get_results()
    assert (done.metrics["loss"], Path(done.checkpoint.path, "step").read_text()) == (1.25, "2")
    assert "exited with code 1" in str(failed.error)
    assert (done.config["x"], done.config["noise"], done.config["seen"]) == (1, -0.8445856056571411, set())
    assert done.config["parts"][1:] == (tune.Checkpoint("/data/base"), tune.get_context)
    assert done.config["wrapped"].function is tune.report
    assert tuner._tune_config.time_budget_s == datetime.timedelta(hours=1)
    assert tuner._tune_config.scheduler == tune.schedulers.MedianStoppingRule()
    assert tuner._run_config.failure_config == tune.FailureConfig(max_failures=1)


def test_going_on_with_version_1_raises_its_version_and_changes_no_other_byte(sample, slurm_job):
    results = sample("version-1/finished") / "results.jsonl"
    before = results.read_bytes()

    tune.Tuner.restore(results.parent, go_on).fit()

    assert results.read_bytes().startswith(before.replace(b'"version": 1', b'"version": 2'))


@pytest.fixture
def Walker():
    class Walker(tune.Trainable):
        def step(self):
            self.position += self.config["stride"]
            return {"position": self.position}

        def save_checkpoint(self, checkpoint_dir):
            return {"position": self.position}

        def load_checkpoint(self, checkpoint):
            self.position = checkpoint["position"]

    return Walker


def test_a_killed_population_of_version_2_goes_on_in_step(sample, slurm_job, Walker):
    """The first trial has exploited the second, and waits at iteration 4. The second was at 3."""
    folder = sample("version-2/killed")
    with pytest.warns(UserWarning, match="without CountResults"):
        tuner = tune.Tuner.restore(folder, Walker)
    assert isinstance(tuner._run_config.progress_reporter, tune.CLIReporter)

    results = tuner.fit()

    assert [result.config for result in results] == [{"stride": each, "shape": (1, 2)} for each in (4, 8)]
    positions = [[each["position"] for each in t.results] for t in tune.ExperimentAnalysis(folder).trials]
    assert positions == [[1, 2, 20, 24, 36, 40], [8, 16, 24, 32, 40, 48]]


def test_a_callback_gets_its_state_of_version_2_back(sample, slurm_job, Walker):
    states = []

    class CountResults(tune.Callback):
        def set_state(self, state):
            states.append(state)

    CountResults.__qualname__ = "CountResults"  # The state is stored under this name.
    folder = sample("version-2/killed")

    tune.run(
        Walker,
        config={"stride": tune.grid_search([1.0, 8.0]), "shape": (1, 2)},
        stop={"training_iteration": 5},
        callbacks=[CountResults()],
        name=folder.name,
        storage_path=folder.parent,
        resume=True,
    )

    assert states == [{"count": 4}]
