"""What the GPU drivers say about this machine: NVML for NVIDIA, sysfs for AMD."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

_WSL_DEVICE = "/dev/dxg"
_NVIDIA_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", _WSL_DEVICE)
_BRANDS = {"NVIDIA", "Tesla", "GeForce", "Quadro", "GRID"}


@dataclass(frozen=True)
class Card:
    """A physical GPU, or a MIG instance of one."""

    uuid: str | None
    model: str | None
    memory: int | None
    instances: tuple[Card, ...] = ()
    fault: str | None = None  # Why no work can run on it.


class DriverError(Exception):
    """A driver is installed but does not answer."""


def open_nvml() -> Any | None:
    """Return the initialised `pynvml` module, or None on a machine without NVIDIA's driver."""
    if "pynvml" not in sys.modules and not any(map(os.path.exists, _NVIDIA_FILES)):
        return None  # The import alone would slow every start.
    try:
        import pynvml
    except ImportError as error:
        raise DriverError(f"{error}; install nvidia-ml-py") from error
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return None  # As in a container that was given no GPU.
        raise DriverError(str(error)) from error
    return pynvml


def ask(nvml: Any, query: Callable[..., Any], *args: Any) -> Any | None:
    """Return NVML's answer, or None: many queries are unsupported on MIG, WSL or old cards."""
    try:
        return query(*args)
    except nvml.NVMLError:
        return None


def nvidia_cards() -> list[Card] | None:
    """Return the NVIDIA GPUs in PCI order, or None if there is no driver."""
    nvml = open_nvml()
    if nvml is None:
        return None
    try:
        return [_card_at(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
    except nvml.NVMLError as error:
        raise DriverError(str(error)) from error
    finally:
        ask(nvml, nvml.nvmlShutdown)


def is_hidden_on_wsl() -> bool:
    """Whether WSL has NVIDIA's library. NVML finds no driver there if a Linux driver's copy comes first."""
    return os.path.exists(_WSL_DEVICE) and os.path.exists("/usr/lib/wsl/lib/libnvidia-ml.so.1")


def _card_at(nvml: Any, index: int) -> Card:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        card = _describe(nvml, handle, short_model(ask(nvml, nvml.nvmlDeviceGetName, handle) or ""))
        mode = ask(nvml, nvml.nvmlDeviceGetMigMode, handle)
        if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return card
        instances = tuple(_describe(nvml, instance, card.model) for instance in _mig_instances(nvml, handle))
    except nvml.NVMLError as error:
        return Card(None, None, None, fault=f"the driver cannot reach it ({error})")
    return replace(
        card, instances=instances, fault=None if instances else "it is in MIG mode with no instance"
    )


def _describe(nvml: Any, handle: Any, model: str | None) -> Card:
    memory = memory_of(nvml, handle)
    return Card(ask(nvml, nvml.nvmlDeviceGetUUID, handle), model, memory and memory[1])


def memory_of(nvml: Any, handle: Any) -> tuple[int, int] | None:
    """Return the bytes used and in all. A GPU that shares the host's memory, as GB10 does, has no figures."""
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
            return None
        import psutil

        host = psutil.virtual_memory()
        return host.total - host.available, host.total
    return memory.used, memory.total


def _mig_instances(nvml: Any, handle: Any) -> Iterator[Any]:
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if (instance := ask(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index)) is not None:
            yield instance


def short_model(name: str) -> str | None:
    """Turn "NVIDIA A100-SXM4-40GB" into "A100", and "NVIDIA GeForce RTX 4090" into "RTX-4090"."""
    words = [word for word in re.split(r"[\s-]+", name) if word and word not in _BRANDS]
    numbered = (position for position, word in enumerate(words) if re.search(r"\d", word))
    return "-".join(words[: next(numbered, len(words)) + 1]) or None


def amd_cards(root: str = "") -> list[Card] | None:
    """Return the AMD GPUs that this process may open, in ROCm's order, or None if there is no driver."""
    nodes = f"{root}/sys/class/kfd/kfd/topology/nodes"
    if not (os.path.exists(f"{root}/dev/kfd") and os.path.isdir(nodes)):
        return None
    cards = []
    for node in sorted(os.listdir(nodes), key=int):
        # A device cgroup makes the properties of another job's GPU unreadable.
        properties = dict(re.findall(r"(\w+) (\d+)", _read(f"{nodes}/{node}/properties")))
        render = f"renderD{properties.get('drm_render_minor')}"
        if int(properties.get("simd_count", 0)) and os.access(f"{root}/dev/dri/{render}", os.R_OK | os.W_OK):
            device = f"{root}/sys/class/drm/{render}/device"
            serial = int(properties.get("unique_id", 0))
            model = "-".join(_read(f"{device}/product_name").split())
            memory = int(_read(f"{device}/mem_info_vram_total") or 0)
            cards.append(Card(f"GPU-{serial:016x}" if serial else None, model or None, memory or None))
    return cards


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""
