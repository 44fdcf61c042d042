"""A trial's code has its process to itself, as a script has."""

import atexit
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest

from aliquot import tune

pytestmark = pytest.mark.usefixtures("slurm_job")


def test_a_signal_handler_can_save_a_checkpoint_and_report_it():
    def train(config):
        def save(number, frame):
            with tempfile.TemporaryDirectory() as folder:
                tune.report(by="handler", checkpoint=tune.Checkpoint.from_directory(folder))

        signal.signal(signal.SIGUSR1, save)
        signal.raise_signal(signal.SIGUSR1)
        tune.report(by="function")

    (trial,) = tune.run(train, verbose=0).trials

    assert [result["by"] for result in trial.results] == ["handler", "function"]
    assert os.path.isdir(trial.checkpoint.path)


@pytest.mark.parametrize(("stops", "stored"), [(False, ["function", "handler"]), (True, ["function"])])
def test_a_handler_may_report_while_the_function_waits_in_a_report(tmp_path, stops, stored):
    def train(config):
        def handler(number, frame):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            (tmp_path / "handling").touch()
            tune.report(by="handler")

        signal.signal(signal.SIGUSR1, handler)
        tune.report(by="function", pid=os.getpid())

    def signal_the_trial(trial_id, result):
        # Python leaves a signal that comes just before a wait until after it, and here the wait is for us.
        while not (tmp_path / "handling").exists():
            os.kill(result["pid"], signal.SIGUSR1)
            time.sleep(0.01)
        return stops

    (trial,) = tune.run(train, stop=signal_the_trial, verbose=0).trials

    assert [result["by"] for result in trial.results] == stored


def test_threads_of_a_trial_report_without_losing_any():
    def train(config):
        threads = [threading.Thread(target=tune.report, args=({"n": n},)) for n in range(8)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]

    (trial,) = tune.run(train, verbose=0).trials

    assert sorted(result["n"] for result in trial.results) == list(range(8))


@pytest.mark.parametrize("reuse", [False, True])
def test_exit_hooks_have_run_when_the_sweep_returns_however_their_trial_ended(tmp_path, reuse):
    def train(config):
        atexit.register((tmp_path / f"{config['end']}.log").touch)
        tune.report(done=config["end"] == "stopped")
        if config["end"] == "failed":
            raise OSError

    space = {"end": tune.grid_search(["returned", "stopped", "failed"])}
    options = {"reuse_actors": reuse, "max_concurrent_trials": 1, "raise_on_failed_trial": False}

    trials = tune.run(train, config=space, verbose=0, **options).trials

    assert [trial.status for trial in trials] == ["TERMINATED", "TERMINATED", "ERROR"]
    assert sorted(path.stem for path in tmp_path.glob("*.log")) == ["failed", "returned", "stopped"]


def test_a_retry_starts_after_the_failed_runs_hooks():
    def train(config):
        if Path("tried").exists():
            return {"closed": Path("closed").exists()}
        Path("tried").touch()
        atexit.register(lambda: (time.sleep(0.1), Path("closed").touch()))
        raise OSError

    assert tune.run(train, max_failures=1, verbose=0).trials[0].last_result["closed"]


@pytest.mark.parametrize("where", ["hook", "finally"])
def test_cleanup_that_never_ends_is_cut_short_with_a_warning(monkeypatch, where):
    def train(config):
        try:
            tune.report(done=True)
        finally:
            atexit.register(signal.pause) if where == "hook" else signal.pause()

    monkeypatch.setenv("TUNE_FORCE_TRIAL_CLEANUP_S", "0.1")

    with pytest.warns(UserWarning, match="cleanup took more than 0.1 s"):
        assert tune.run(train, verbose=0).trials[0].status == "TERMINATED"


def test_a_function_that_cannot_be_loaded_fails_its_trial():
    class Unloadable:
        def __call__(self, config): ...

        def __reduce__(self):
            return int, ("no function",)

    (trial,) = tune.run(Unloadable(), raise_on_failed_trial=False, verbose=0).trials

    assert "no function" in str(trial.error)
