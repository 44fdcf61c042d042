"""A TorchTrainer with two workers, up to the end of its first step."""

import tempfile
import time
from pathlib import Path

import ray
import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_model
from twice import CORES, time_twice


def step(config) -> None:
    model = prepare_model(torch.nn.Linear(1, 1))
    model(torch.ones(1, 1)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    if train.get_context().get_world_rank() == 0:
        Path(config["folder"], "stepped").write_text(str(time.time()))


def first_step() -> float:
    with tempfile.TemporaryDirectory() as folder:
        TorchTrainer(
            step,
            train_loop_config={"folder": folder},
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(storage_path=folder),
        ).fit()
        return float(Path(folder, "stepped").read_text())


ray.init(num_cpus=max(CORES, 2), include_dashboard=False)
time_twice(first_step)
