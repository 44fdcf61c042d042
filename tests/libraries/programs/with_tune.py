"""Run with `--tune ray`."""

import json
import tempfile
from pathlib import Path

from common import story, tell_stories
from ray import tune
from ray.tune.schedulers import ASHAScheduler

assert tune.__name__ == "ray.tune"


class Climber(tune.Trainable):
    def setup(self, config):
        self.height = 0

    def step(self):
        self.height += self.config["pace"]
        return {"height": self.height}

    def save_checkpoint(self, folder):
        Path(folder, "height").write_text(json.dumps(self.height))

    def load_checkpoint(self, folder):
        self.height = json.loads(Path(folder, "height").read_text())


@story
def a_scheduler_stops_the_slow_trials_of_a_class():
    scheduler = ASHAScheduler(max_t=8, grace_period=2, reduction_factor=2)
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            Climber,
            param_space={"pace": tune.grid_search([4, 3, 2, 1])},
            tune_config=tune.TuneConfig(metric="height", mode="max", scheduler=scheduler),
            run_config=tune.RunConfig(
                storage_path=storage, checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True)
            ),
        ).fit()
        best = results.get_best_result()
        assert Path(best.checkpoint.path, "height").read_text() == "32"
    assert not results.errors
    assert min(result.metrics["training_iteration"] for result in results) < 8


tell_stories(cpus=2)
