"""Train with torch.distributed while a second worker group shares the same GPUs.

The two GPUs are logical, so this runs on any machine. With real ones, use "nccl" and move the model
and the batches to "cuda": each rank sees only its own device.

    python examples/worker_group.py
"""

import os

import torch
import torch.distributed as dist

import aliquot
from aliquot.util import WorkerGroup, WorkerGroupError, placement_group


class Sampler:
    def __init__(self):
        torch.manual_seed(int(os.environ["RANK"]))

    def sample(self):
        inputs = torch.randn(256, 4)
        return inputs, inputs.sum(dim=1, keepdim=True)

    def gpu(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]


class Trainer:
    def __init__(self, learning_rate):
        dist.init_process_group("gloo")  # The rank, the world's size and the address are in the environment.
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        self.optimiser = torch.optim.SGD(self.model.parameters(), learning_rate)

    def step(self, batch):
        inputs, targets = batch
        self.optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(self.model(inputs), targets)
        loss.backward()
        self.optimiser.step()
        return loss.item()

    def weights(self):
        return self.model.module.weight.tolist()

    def gpu(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def crash_rank_1(self):
        if dist.get_rank() == 1:
            os._exit(1)
        dist.barrier()


aliquot.init(num_cpus=2, num_gpus=2)
bundles = placement_group([{"CPU": 1, "GPU": 1}] * 2)
samplers = WorkerGroup(Sampler, bundles, num_cpus=0.5, num_gpus=0.25)
trainers = WorkerGroup(Trainer, bundles, args=[0.1], num_cpus=0.5, num_gpus=0.75)
print("samplers on GPUs", samplers.call("gpu"), "and trainers on", trainers.call("gpu"))

for step in range(31):
    batches = samplers.submit("sample")  # References: each batch goes from rank i to rank i.
    losses = trainers.call_each("step", batches)
    if step % 10 == 0:
        print(f"step {step}: loss {sum(losses) / len(losses):.4f}")

first, second = trainers.call("weights")
print("the replicas agree:", first == second)

try:
    trainers.call("crash_rank_1")
except WorkerGroupError as error:
    print(error)
