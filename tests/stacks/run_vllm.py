"""vLLM's Ray executor and its Ray metrics, with two tensor-parallel workers that have no model."""

import os
import signal
import threading
from types import SimpleNamespace

import prometheus_client
import ray
import vllm_stand_in
from vllm.config import DeviceConfig, ParallelConfig, VllmConfig
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2
from vllm.v1.metrics.ray_wrappers import RayCounterWrapper

from aliquot.util.prometheus import Collector

ray.init(num_cpus=2, num_gpus=2, runtime_env={"worker_process_setup_hook": vllm_stand_in.install})
parallel = ParallelConfig(
    tensor_parallel_size=2, distributed_executor_backend="ray", worker_cls="vllm_stand_in.Worker"
)
config = VllmConfig(parallel_config=parallel, device_config=DeviceConfig("cpu"))
config.model_config = SimpleNamespace(supports_multimodal_inputs=False, is_hybrid=False)
executor = RayExecutorV2(config)
assert executor.collective_rpc("sum_of_ranks", timeout=60) == [([0], 3), ([1], 3)]

RayCounterWrapper("vllm:prompt_tokens", labelnames=["engine"]).labels("0").inc(7)
prometheus_client.REGISTRY.register(Collector())
samples = [sample for family in prometheus_client.REGISTRY.collect() for sample in family.samples]
assert [each.value for each in samples if each.name == "ray_vllm_prompt_tokens_total"] == [7]

noticed = threading.Event()
executor.register_failure_callback(noticed.set)
os.kill(executor.collective_rpc(lambda worker: os.getpid(), timeout=60)[1], signal.SIGKILL)
assert noticed.wait(60), "the executor did not notice that a worker died"
