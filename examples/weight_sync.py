"""A trainer sends its weights straight to its samplers after each step, without the object store.

With a GPU for each actor they go by NCCL, and otherwise by Gloo. It needs PyTorch.
"""

import torch

import aliquot
from aliquot.experimental.collective import create_collective_group

SAMPLERS, STEPS = 2, 30
DEVICE, BACKEND = ("cuda", "nccl") if torch.cuda.device_count() > SAMPLERS else ("cpu", "gloo")


@aliquot.remote(num_cpus=0, num_gpus=int(DEVICE == "cuda"))
class Trainer:
    def __init__(self):
        self.policy = torch.nn.Linear(8, 1, device=DEVICE)
        self.optimizer = torch.optim.SGD(self.policy.parameters(), lr=0.2)

    @aliquot.method(tensor_transport=BACKEND)
    def weights(self):
        return self.policy.state_dict()

    def learn(self, *batches):
        states, targets = (torch.cat(parts).to(DEVICE) for parts in zip(*batches, strict=True))
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(self.policy(states), targets).backward()
        self.optimizer.step()


@aliquot.remote(num_cpus=0, num_gpus=int(DEVICE == "cuda"))
class Sampler:
    def __init__(self):
        self.policy = torch.nn.Linear(8, 1, device=DEVICE).requires_grad_(False)
        self.error = float("inf")

    def sample(self, weights):
        self.policy.load_state_dict(weights)
        states = torch.randn(64, 8, device=DEVICE)
        targets = states.sum(dim=1, keepdim=True)
        self.error = (self.policy(states) - targets).abs().mean().item()
        return states.cpu(), targets.cpu()

    def latest_error(self):
        return self.error


aliquot.init(preload=["torch"])
trainer, samplers = Trainer.remote(), [Sampler.remote() for _ in range(SAMPLERS)]
create_collective_group([trainer, *samplers], BACKEND)

for step in range(STEPS):
    weights = trainer.weights.remote()
    # `learn` needs every batch, so the weights do not change while a sampler is reading them.
    trainer.learn.remote(*[sampler.sample.remote(weights) for sampler in samplers])
    if step % 10 == 9:
        errors = aliquot.get([sampler.latest_error.remote() for sampler in samplers])
        print(f"step {step + 1}: the samplers' error is {max(errors):.4f}")
