"""Caps the GPU memory of PyTorch and TensorFlow, which take a call. JAX and CuPy read variables."""

from __future__ import annotations

from functools import partial
from typing import Any

from aliquot._wire.specs import Identity
from aliquot._worker.frameworks import imports


def install(identity: Identity) -> None:
    # PyTorch runs the queued call as CUDA starts. Starting it at import would fix the device list too early.
    imports.after("torch", lambda torch: torch.cuda._lazy_call(partial(_cap_torch, identity, torch.cuda)))
    imports.after("tensorflow", partial(_cap_tensorflow, identity))


def _cap_torch(identity: Identity, cuda: Any) -> None:
    for ordinal, (cap, size) in _by_ordinal(identity, cuda.device_count()).items():
        with cuda.device(ordinal):  # Some versions would make it the current device.
            cuda.set_per_process_memory_fraction(cap / size, ordinal)


def _cap_tensorflow(identity: Identity, tensorflow: Any) -> None:
    config = tensorflow.config
    gpus = config.list_physical_devices("GPU")
    for ordinal, (cap, _) in _by_ordinal(identity, len(gpus)).items():
        limit = config.LogicalDeviceConfiguration(memory_limit=max(1, cap >> 20))
        config.set_logical_device_configuration(gpus[ordinal], [limit])


def _by_ordinal(identity: Identity, count: int) -> dict[int, tuple[int, int]]:
    """The cap and size of each device that the worker holds, among the `count` that a framework sees."""
    caps = {identity.visible_gpus.index(position): (cap, size) for position, cap, size in identity.gpu_caps}
    if count == len(identity.visible_gpus):
        return caps
    return dict.fromkeys(range(count), min(caps.values()))  # The program has made its own device list.
