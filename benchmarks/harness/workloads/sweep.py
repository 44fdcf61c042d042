"""The sweep of tune.py, written once for Ray Tune and aliquot."""

import importlib
import os
import tempfile
import time

from harness.timing import Plan

REPORTS, GPUS = 10, 2

plan = Plan.from_argv()
rt = importlib.import_module(plan.runtime)
tune = importlib.import_module(f"{plan.runtime}.tune")


def train(config: dict[str, int]) -> None:
    for step in range(REPORTS):
        tune.report({"score": config["x"] + step, "gpu": os.environ["CUDA_VISIBLE_DEVICES"]})


def trials_per_second(trials: int, reuse_actors: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        results = tune.Tuner(
            tune.with_resources(train, {"gpu": 0.5}),
            param_space={"x": tune.grid_search(list(range(trials)))},
            tune_config=tune.TuneConfig(reuse_actors=reuse_actors),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        took = time.perf_counter() - start
        assert sorted(result.metrics["score"] for result in results) == [
            x + REPORTS - 1 for x in range(trials)
        ]
        assert not results.errors
        assert {result.metrics["training_iteration"] for result in results} == {REPORTS}
        assert {result.metrics["gpu"] for result in results} <= set(map(str, range(GPUS)))
    return trials / took


rt.init(num_cpus=plan.cores, num_gpus=GPUS, include_dashboard=False)
trials_per_second(2, reuse_actors=False)
for row in plan.rows:
    process, trials = row.split("@")
    plan.record(row, trials_per_second(int(trials), reuse_actors=process == "reused"))
rt.shutdown()
