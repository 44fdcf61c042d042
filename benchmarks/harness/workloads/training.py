"""A whole job: logistic regression by a parameter server and four half-GPU workers, then scoring by tasks."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

WORKERS, EXAMPLES, FEATURES, STEPS = 4, 4096, 128, 50
Shard = tuple[np.ndarray, np.ndarray]


def make_shards() -> list[Shard]:
    random = np.random.default_rng(0)
    truth = random.normal(size=FEATURES)
    inputs = [random.normal(size=(EXAMPLES, FEATURES)) for _ in range(WORKERS)]
    return [(x, (x @ truth + random.normal(size=EXAMPLES) > 0).astype(float)) for x in inputs]


class Worker:
    def __init__(self, shard: Shard) -> None:
        self.x, self.y = shard

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        return self.x.T @ (1 / (1 + np.exp(self.x @ -weights)) - self.y) / len(self.y)


class Server:
    def __init__(self) -> None:
        self.weights = np.zeros(FEATURES)

    def step(self, *gradients: np.ndarray) -> np.ndarray:
        self.weights = self.weights - sum(gradients) / WORKERS
        return self.weights


def loss(shard: Shard, weights: np.ndarray) -> float:
    x, y = shard
    return float(np.logaddexp(0, (1 - 2 * y) * (x @ weights)).mean())


def in_one_process(shards: Sequence[Shard]) -> float:
    server, workers = Server(), [Worker(shard) for shard in shards]
    weights = server.step()
    for _ in range(STEPS):
        weights = server.step(*(worker.gradient(weights) for worker in workers))
    return sum(loss(shard, weights) for shard in shards)


def on_runtime(rt: Any, shards: Sequence[Shard]) -> float:
    groups = importlib.import_module(f"{rt.__name__}.util.placement_group")
    strategies = importlib.import_module(f"{rt.__name__}.util.scheduling_strategies")
    stored = [rt.put(shard) for shard in shards]
    group = groups.placement_group([{"GPU": 0.5}] * WORKERS)
    worker_class = rt.remote(num_cpus=0, num_gpus=0.5)(Worker)
    in_bundle = [strategies.PlacementGroupSchedulingStrategy(group, index) for index in range(WORKERS)]
    workers = [
        worker_class.options(scheduling_strategy=strategy).remote(shard)
        for strategy, shard in zip(in_bundle, stored, strict=True)
    ]
    server = rt.remote(num_cpus=0)(Server).remote()

    weights = server.step.remote()
    for _ in range(STEPS):
        weights = server.step.remote(*(worker.gradient.remote(weights) for worker in workers))
        rt.wait([weights])
    score = rt.remote(loss)
    total = sum(rt.get([score.remote(shard, weights) for shard in stored]))

    rt.kill(server)
    groups.remove_placement_group(group)
    return total
