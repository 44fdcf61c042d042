import itertools
import os
import sys
import time
from collections import Counter

import pytest

import aliquot
from aliquot import tune
from aliquot.util.placement_group import get_current_placement_group, placement_group_table

pytestmark = pytest.mark.usefixtures("slurm_job")


def meeting_of(count, folder):
    """A trial that waits until `count` have begun, so that they are sure to overlap."""
    folder.mkdir()

    def train(config):
        start = time.monotonic()
        (folder / tune.get_context().get_trial_id()).touch()
        while len(os.listdir(folder)) < count:
            time.sleep(0.005)
        gpu, group = os.environ["CUDA_VISIBLE_DEVICES"], get_current_placement_group().id.hex()
        tune.report(gpu=gpu, group=group, pid=os.getpid(), start=start, end=time.monotonic())

    return train


def most_at_once(runs):
    changes = sorted([(run["start"], 1) for run in runs] + [(run["end"], -1) for run in runs])
    return max(itertools.accumulate(change for _, change in changes))


@pytest.mark.parametrize(("share", "per_gpu"), [(1, 1), (0.5, 2), (0.6, 1)])
def test_trials_fill_the_jobs_gpus_and_never_overfill_one(tmp_path, share, per_gpu):
    train = meeting_of(3 * per_gpu, tmp_path / "meeting")

    trials = tune.run(train, num_samples=12, resources_per_trial={"cpu": 1, "gpu": share}, verbose=0).trials

    runs = [trial.last_result for trial in trials]
    assert [most_at_once([run for run in runs if run["gpu"] == gpu]) for gpu in "467"] == [per_gpu] * 3
    assert len({run["group"] for run in runs}) == len({run["pid"] for run in runs}) == 12
    assert [trial.devices[0]["gpu_ids"] for trial in trials] == [[run["gpu"]] for run in runs]


def test_max_concurrent_trials_is_reached_and_not_passed(tmp_path):
    analysis = tune.run(
        meeting_of(2, tmp_path / "meeting"), num_samples=6, max_concurrent_trials=2, verbose=0
    )

    assert most_at_once(analysis.results.values()) == 2


def test_a_custom_resource_limits_trials_too(tmp_path):
    wanted = {"cpu": 0.1, "custom_resources": {"licence": 0.5}}

    analysis = tune.run(
        meeting_of(2, tmp_path / "meeting"), num_samples=5, resources_per_trial=wanted, verbose=0
    )

    assert most_at_once(analysis.results.values()) == 2


@pytest.mark.parametrize("own", [{"CPU": 1}, {}])
def test_the_work_that_a_trial_starts_stays_in_its_group(own):
    def train(config):
        def where():
            return get_current_placement_group().id.hex(), os.environ["CUDA_VISIBLE_DEVICES"]

        class Helper:
            def where(self):
                return where()

        helper = aliquot.remote(num_cpus=0, num_gpus=0.5)(Helper).remote()
        task = aliquot.remote(num_cpus=0, num_gpus=0.5)(where)
        tune.report(own=where(), children=aliquot.get([helper.where.remote(), task.remote()]))

    bundles = tune.PlacementGroupFactory([own, {"GPU": 1}])

    for trial in tune.run(train, num_samples=3, resources_per_trial=bundles, verbose=0).trials:
        group, visible = trial.last_result["own"]
        assert visible == ""
        assert trial.last_result["children"] == [[group, trial.devices[-1]["gpu_ids"][0]]] * 2


def test_resources_may_follow_the_config():
    def train(config):
        return {"gpus": len(aliquot.get_gpu_ids()), "asked": tune.get_context().get_trial_resources().bundles}

    trainable = tune.with_resources(train, lambda config: {"gpu": config["gpus"]})

    results = tune.Tuner(trainable, param_space={"gpus": tune.grid_search([3, 1, 2])}).fit()

    assert [(r.metrics["gpus"], r.metrics["asked"]) for r in results] == [
        (n, [{"GPU": n}]) for n in (3, 1, 2)
    ]


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"gpu": 4}, "needs 4 GPU, and the cluster has 3"),
        ({"cpu": 7}, "needs 7 CPU, and the cluster has 6"),
        ({"gpus": 1}, "Did you mean 'gpu'"),
        ({"gpu": 1.5}, "1.5"),
        ({"cpu": 0}, "must reserve something"),
        (tune.PlacementGroupFactory([{"GPU": 0.6}] * 4), "cannot be laid out"),
        (tune.PlacementGroupFactory([{"CPU": 1}] * 2, "STRICT_SPREAD"), "STRICT_SPREAD"),
        (lambda config: {"gpu": config["x"]}, "needs 4 GPU"),
    ],
)
def test_a_trial_that_can_never_fit_is_refused_before_anything_starts(home, resources, message):
    with pytest.raises(ValueError, match=message):
        tune.run(lambda config: 1, config={"x": tune.grid_search([1, 4])}, resources_per_trial=resources)

    assert not list(home.iterdir())


def test_a_trial_may_be_told_to_wait_for_larger_nodes():
    analysis = tune.run(
        lambda config: 1, resources_per_trial={"gpu": 4}, wait_for_nodes=True, time_budget_s=0.1
    )

    assert analysis.trials == []


def test_a_sweep_gives_back_every_group_however_it_ends():
    def stop(trial_id, result):
        raise LookupError("a fault in the driver")

    with pytest.raises(LookupError):
        tune.run(lambda config: 1, num_samples=30, stop=stop, verbose=0)

    assert {group["state"] for group in placement_group_table().values()} == {"REMOVED"}


@pytest.mark.parametrize("limit", [None, 3])
def test_reused_actors_serve_trial_after_trial_on_their_own_gpu(tmp_path, limit):
    options = {"resources_per_trial": {"gpu": 1}, "max_concurrent_trials": limit, "verbose": 0}

    analysis = tune.run(meeting_of(3, tmp_path / "meeting"), num_samples=20, reuse_actors=True, **options)

    slots = Counter((run["pid"], run["gpu"]) for run in analysis.results.values())
    assert sorted(gpu for _, gpu in slots) == ["4", "6", "7"] and slots.total() == 20


def test_a_trials_process_loads_no_heavy_package():
    def train(config):
        return {
            "loaded": sorted({"numpy", "optuna", "pandas", "rich", "aliquot.tune.tuner"} & set(sys.modules))
        }

    assert tune.run(train, verbose=0).trials[0].last_result["loaded"] == []
