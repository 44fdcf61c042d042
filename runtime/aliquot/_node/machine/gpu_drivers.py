"""What the GPU drivers say about this machine: NVML for NVIDIA, sysfs for AMD."""

from __future__ import annotations

import ctypes
import glob
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from aliquot._node.machine import gpu_names
from aliquot._wire.tuples import NamedTuple

_WSL_DEVICE = "/dev/dxg"
_NVIDIA_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", _WSL_DEVICE)
_PCI_DEVICES = "/sys/bus/pci/devices"
_MASK_WORDS = 64  # Of 64 bits each, in a set of cores or of NUMA nodes.


class Card(NamedTuple):
    """A physical GPU, or a MIG instance of one."""

    uuid: str | None
    model: str | None
    memory: int | None
    instances: tuple[Card, ...] = ()
    fault: str | None = None  # Why no work can run on it.
    alias: str | None = None  # Ray's name for the model, if that differs.
    island: int = -1  # The same for cards that NVLink, or AMD's xGMI, joins.
    numa: int = -1
    cores: frozenset[int] = frozenset()  # The CPUs that are nearest to it.
    exclusive: bool = False  # The driver admits one process at a time.


class DriverError(Exception):
    """A driver is installed but does not answer."""


def open_nvml() -> Any | None:
    """Return the initialised `pynvml` module, or None on a machine without NVIDIA's driver."""
    if "pynvml" not in sys.modules and not _has_nvidia_driver():
        return None  # The import alone would slow every start.
    try:
        import pynvml
    except ImportError as error:
        raise DriverError(f"{error}; install nvidia-ml-py") from error
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return None  # As in a container that was given no GPU.
        if error.value != pynvml.NVML_ERROR_DRIVER_NOT_LOADED or has_nvidia_hardware():
            raise DriverError(str(error)) from error
        return None  # The driver is installed on a machine with no GPU.
    return pynvml


def _has_nvidia_driver() -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL("libnvidia-ml.so.1"))
    return any(map(os.path.exists, _NVIDIA_FILES))


def has_nvidia_hardware() -> bool:
    """Whether the bus has a display controller of NVIDIA's, with or without a driver."""
    return any(
        _read(f"{device}/vendor").startswith("0x10de") and _read(f"{device}/class").startswith("0x03")
        for device in glob.glob(f"{_PCI_DEVICES}/*")
    )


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
        cards = [_card_at(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
        return _with_islands(nvml, cards)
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
        card = _describe(nvml, handle)
        mode = ask(nvml, nvml.nvmlDeviceGetMigMode, handle)
        if card.fault or not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return card
        instances = tuple(_identify(nvml, instance, card) for instance in _mig_instances(nvml, handle))
    except nvml.NVMLError as error:
        return Card(None, None, None, fault=f"the driver cannot reach it ({error})")
    fault = None if instances else "it is in MIG mode with no instance"
    return card._replace(instances=instances, fault=fault)


def _describe(nvml: Any, handle: Any) -> Card:
    model, alias = gpu_names.of_nvidia(ask(nvml, nvml.nvmlDeviceGetName, handle) or "")
    mode = ask(nvml, nvml.nvmlDeviceGetComputeMode, handle)
    # Not nvmlDeviceGetNumaNodeId, which is about a GPU whose own memory is a NUMA node.
    nodes = ask(nvml, nvml.nvmlDeviceGetMemoryAffinity, handle, _MASK_WORDS, nvml.NVML_AFFINITY_SCOPE_NODE)
    fault = None
    if mode == nvml.NVML_COMPUTEMODE_PROHIBITED:
        fault = "its compute mode is Prohibited"
    elif (rows := ask(nvml, nvml.nvmlDeviceGetRemappedRows, handle)) and rows[3]:
        fault = "it has bad memory that it could not remap"
    card = Card(
        None,
        model,
        None,
        fault=fault,
        alias=alias,
        numa=min(_members(nodes), default=-1),
        cores=_members(ask(nvml, nvml.nvmlDeviceGetCpuAffinity, handle, _MASK_WORDS)),
        exclusive=mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )
    return _identify(nvml, handle, card)


def _identify(nvml: Any, handle: Any, like: Card) -> Card:
    memory = memory_of(nvml, handle)
    return like._replace(uuid=ask(nvml, nvml.nvmlDeviceGetUUID, handle), memory=memory and memory[1])


def _members(mask: Iterable[int] | None) -> frozenset[int]:
    words = enumerate(mask or ())
    return frozenset(
        64 * at + bit for at, word in words for bit in range(word.bit_length()) if word >> bit & 1
    )


def _with_islands(nvml: Any, cards: list[Card]) -> list[Card]:
    """Number each set of cards that NVLink joins, directly or through a switch, by its first card."""
    whole = (index for index, card in enumerate(cards) if not card.fault and not card.instances)
    handles = {index: nvml.nvmlDeviceGetHandleByIndex(index) for index in whole}
    islands = {index: {index} for index in handles}
    for one, other in itertools.combinations(handles, 2):
        pair = handles[one], handles[other], nvml.NVML_P2P_CAPS_INDEX_NVLINK
        if (
            other not in islands[one]
            and ask(nvml, nvml.nvmlDeviceGetP2PStatus, *pair) == nvml.NVML_P2P_STATUS_OK
        ):
            joined = islands[one] | islands[other]
            islands |= dict.fromkeys(joined, joined)
    numbers = {index: min(island) for index, island in islands.items() if len(island) > 1}
    return [card._replace(island=numbers.get(index, -1)) for index, card in enumerate(cards)]


def memory_of(nvml: Any, handle: Any) -> tuple[int, int] | None:
    """Return the bytes used and in all, which are the host's for a GPU that shares its memory, as GB10 does.

    Raises NVMLError if the device cannot be reached.
    """
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        if error.value in (
            nvml.NVML_ERROR_GPU_IS_LOST,
            nvml.NVML_ERROR_RESET_REQUIRED,
            nvml.NVML_ERROR_UNKNOWN,
        ):
            raise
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


def handles_by_uuid(nvml: Any) -> dict[str, Any]:
    """Of the cards and MIG instances that answer. NVML's own search by UUID fails if any card is lost."""
    handles = {}
    for index in range(ask(nvml, nvml.nvmlDeviceGetCount) or 0):
        with suppress(nvml.NVMLError):
            card = nvml.nvmlDeviceGetHandleByIndex(index)
            handles[nvml.nvmlDeviceGetUUID(card)] = card
            handles |= {nvml.nvmlDeviceGetUUID(each): each for each in _mig_instances(nvml, card)}
    return handles


def amd_cards(root: str = "") -> list[Card] | None:
    """Return the AMD GPUs that this process may open, in ROCm's order, or None if there is no driver."""
    nodes = f"{root}/sys/class/kfd/kfd/topology/nodes"
    if not (os.path.exists(f"{root}/dev/kfd") and os.path.isdir(nodes)):
        return None
    cards: list[Card] = []
    hives: dict[int, int] = {}
    for node in sorted(os.listdir(nodes), key=int):
        # A device cgroup makes the properties of another job's GPU unreadable.
        properties = dict(re.findall(r"(\w+) (\d+)", _read(f"{nodes}/{node}/properties")))
        render = f"renderD{properties.get('drm_render_minor')}"
        if int(properties.get("simd_count", 0)) and os.access(f"{root}/dev/dri/{render}", os.R_OK | os.W_OK):
            hive = int(properties.get("hive_id", 0))
            island = hives.setdefault(hive, len(cards)) if hive else -1
            serial = int(properties.get("unique_id", 0))
            cards.append(_amd_card(f"{root}/sys/class/drm/{render}/device", serial, island))
    return cards


def _amd_card(device: str, serial: int, island: int) -> Card:
    model, alias = gpu_names.of_amd(_read(f"{device}/product_name"), _read(f"{device}/device"))
    mask = int(_read(f"{device}/local_cpus").replace(",", "") or "0", 16)
    return Card(
        f"GPU-{serial:016x}" if serial else None,
        model,
        int(_read(f"{device}/mem_info_vram_total") or 0) or None,
        alias=alias,
        island=island,
        numa=int(_read(f"{device}/numa_node") or -1),
        cores=_members([mask]),
    )


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""
