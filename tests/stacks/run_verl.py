"""verl's single controller: two roles that share each GPU of a resource pool take gradient steps together."""

import os

import ray
import torch
import torch.distributed as distributed
from verl import DataProto
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray.base import (
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    create_colocated_worker_cls,
)


@ray.remote
class Trainer(Worker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def start(self):
        distributed.init_process_group("gloo")  # From the variables that verl's worker group sets.
        self.weight = torch.zeros(())
        return ray.get_gpu_ids()

    @register(dispatch_mode=Dispatch.DP_COMPUTE_PROTO)
    def step(self, data):
        gradient = (self.weight - data.batch["reward"]).mean()
        distributed.all_reduce(gradient)
        self.weight -= 0.5 * gradient / self.world_size
        return DataProto.from_dict({"weight": self.weight.repeat(len(data))})


@ray.remote
class Rewarder(Worker):
    @register(dispatch_mode=Dispatch.DP_COMPUTE_PROTO)
    def score(self, data):
        return DataProto.from_dict({"reward": 2 * data.batch["answer"]})

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def pid(self):
        return os.getpid()


ray.init(num_cpus=8, num_gpus=2)
roles = {"trainer": RayClassWithInitArgs(Trainer), "rewarder": RayClassWithInitArgs(Rewarder)}
pool = RayResourcePool([2], use_gpu=True, max_colocate_count=2)
groups = RayWorkerGroup(pool, create_colocated_worker_cls(roles), device_name="cuda").spawn(roles)

assert sorted(groups["trainer"].start()) == [[0], [1]]
assert len(set(groups["rewarder"].pid())) == 2
answers = DataProto.from_dict({"answer": torch.arange(8.0)})
weights = [groups["trainer"].step(groups["rewarder"].score(answers)).batch["weight"] for _ in range(3)]
assert [each.tolist() for each in weights] == [[3.5] * 8, [5.25] * 8, [6.125] * 8]
