import psutil
import pytest

from aliquot import tune
from aliquot.exceptions import RayError


def test_trials_that_lose_their_runtime_are_interrupted_not_failed(start, tmp_path):
    before = set(psutil.Process().children())
    start()
    (agent,) = (child.pid for child in set(psutil.Process().children()) - before)

    def kill_agent(trial_id, result):
        if result["training_iteration"] == 1:
            psutil.Process(agent).kill()

    def train(config):
        while True:
            tune.report()

    with pytest.raises(RayError):
        tune.run(train, stop=kill_agent, storage_path=tmp_path, name="s")

    assert [trial.status for trial in tune.ExperimentAnalysis(tmp_path / "s").trials] == ["PENDING"]
