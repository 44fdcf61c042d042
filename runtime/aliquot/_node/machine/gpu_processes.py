"""Which of this machine's processes the pids in NVML's lists are.

In a container, some drivers list the host's pids, which may equal those of quite other processes here.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from aliquot._node.machine.gpu_drivers import ask

_HOSTS_PID_NAMESPACE = "pid:[4026531836]"  # The kernel gives the first one this number.
_CONTROL_DEVICE = "/dev/nvidiactl"


class GpuProcess(NamedTuple):
    pid: int
    memory: int
    ancestors: tuple[int, ...]
    spared: str  # Why it must not be killed on this evidence, or "".


def on(nvml: Any, handle: Any) -> list[GpuProcess]:
    """The processes that compute on a device."""
    clients = ask(nvml, nvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    listed = [*(ask(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle) or []), *clients]
    memory = {process.pid: process.usedGpuMemory or 0 for process in listed}
    ancestors = {pid: _ancestors(pid) for pid in memory}
    spared = {client.pid: "killing a client of MPS can hang the others" for client in clients}
    if not _has_hosts_pids():
        all_are_here = all(ancestors[pid] is not None for pid in memory if pid)
        doubtful = (pid for pid in memory if not (all_are_here and _may_use_driver(pid)))
        spared |= dict.fromkeys(doubtful, "the driver's pids may not be those of this container")
    return [GpuProcess(pid, memory[pid], ancestors[pid] or (), spared.get(pid, "")) for pid in memory]


def _ancestors(pid: int) -> tuple[int, ...] | None:
    """None if there is no such process."""
    found: list[int] = []
    with suppress(psutil.Error, OSError):
        while pid := psutil.Process(pid).ppid():
            found.append(pid)
        return tuple(found)
    return tuple(found) or None  # /proc may hide other users' processes.


def _has_hosts_pids() -> bool:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid") == _HOSTS_PID_NAMESPACE
    return False


def _may_use_driver(pid: int) -> bool:
    """Where the driver has a control device, each of its users has that open."""
    if not os.path.exists(_CONTROL_DEVICE):
        return True
    with suppress(OSError):
        fds = f"/proc/{pid}/fd"
        return any(os.path.realpath(f"{fds}/{fd}") == _CONTROL_DEVICE for fd in os.listdir(fds))
    return False
