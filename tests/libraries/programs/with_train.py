import os
import signal
import tempfile

import ray.data
import torch
from common import NODES, here, story, tell_stories
from ray import train
from ray.train.torch import TorchTrainer, prepare_model

EPOCHS = 3


def fit():
    model, done = torch.nn.Linear(1, 1, bias=False), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, done = torch.load(f"{folder}/model")
        model.load_state_dict(weights)
    together = prepare_model(model)
    optimizer = torch.optim.SGD(together.parameters(), lr=0.5)
    nodes = [None, None]
    torch.distributed.all_gather_object(nodes, here())
    for epoch in range(done, EPOCHS):
        rows = 0
        for batch in train.get_dataset_shard("train").iter_torch_batches(batch_size=5, dtypes=torch.float32):
            optimizer.zero_grad()
            ((together(batch["x"][:, None]) - 2 * batch["x"][:, None]) ** 2).mean().backward()
            optimizer.step()
            rows += len(batch["x"])
        train.get_all_reported_checkpoints()  # Waits until Train's controller knows of the last one.
        if (epoch, done, train.get_context().get_world_rank()) == (1, 0, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        with tempfile.TemporaryDirectory() as folder:
            torch.save((model.state_dict(), epoch + 1), f"{folder}/model")
            metrics = {
                "weight": model.weight.item(),
                "began_at": done,
                "rows": rows,
                "nodes": len(set(nodes)),
            }
            train.report(metrics, checkpoint=train.Checkpoint.from_directory(folder))


@story
def a_run_goes_on_from_its_checkpoint_after_a_worker_is_killed():
    with tempfile.TemporaryDirectory() as storage:
        result = TorchTrainer(
            fit,
            datasets={"train": ray.data.from_items([{"x": 1.0}] * 40, override_num_blocks=4)},
            scaling_config=train.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
            run_config=train.RunConfig(
                storage_path=storage, failure_config=train.FailureConfig(max_failures=1)
            ),
        ).fit()
        assert torch.load(f"{result.checkpoint.path}/model")[1] == EPOCHS
    assert abs(result.metrics.pop("weight") - 2) < 1e-3
    assert result.metrics == {"began_at": 1, "rows": 20, "nodes": NODES}, result.metrics


tell_stories(cpus=4)
