"""In place of CUDA: a platform whose devices are logical GPUs, and a worker without a model."""

import ray
import torch
import torch.distributed as distributed
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class LogicalGpus(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"
    ray_device_key = "GPU"
    device_control_env_var = "CUDA_VISIBLE_DEVICES"
    ray_noset_device_env_vars = ("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",)

    @classmethod
    def set_device(cls, device):
        pass


def install():
    vllm.platforms._current_platform = LogicalGpus()


install()

from vllm.v1.worker.worker_base import WorkerBase  # noqa: E402  It asks for the platform as it loads.


class Worker(WorkerBase):
    def init_device(self):
        size = self.parallel_config.world_size
        distributed.init_process_group("gloo", self.distributed_init_method, rank=self.rank, world_size=size)

    def load_model(self):
        pass

    def sum_of_ranks(self):
        total = torch.tensor(self.rank + 1)
        distributed.all_reduce(total)
        return ray.get_gpu_ids(), total.item()
