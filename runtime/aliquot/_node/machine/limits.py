"""How many CPUs and how much memory this process may use, under affinity, cgroups and Slurm."""

from __future__ import annotations

import functools
import os
import re
import resource
from collections.abc import Iterator, Mapping
from contextlib import suppress

STORE_FRACTION = 0.3
LARGEST_DEFAULT_STORE = 200 * 10**9
_SMALLEST_FILE_LIMIT = 1 << 20  # Each worker's board is a file in memory too.

_ROOT = ""  # Tests put a made-up /proc and /sys here.


def cpu_count(environ: Mapping[str, str]) -> int:
    """Return the least of our affinity, every CPU quota above us, and Slurm's allocation."""
    counts = [len(os.sched_getaffinity(0)), *map(_cpu_quota, _cgroups(_ROOT, "cpu")), _slurm_cpus(environ)]
    return min(count for count in counts if count)


def memory_limit(environ: Mapping[str, str]) -> int:
    """Return the least, in bytes, of the machine's memory, every limit above us, and Slurm's allocation."""
    limits = [_meminfo()["MemTotal"], *(limit for _, limit in _memory_groups()), _slurm_memory(environ)]
    return min(limit for limit in limits if limit)


def is_slurm_task(environ: Mapping[str, str]) -> bool:
    """Whether `srun` started this process as one of a step's tasks, and not as an interactive shell."""
    return "SLURM_STEP_NUM_TASKS" in environ and "SLURM_PTY_PORT" not in environ


def store_size(asked: int | None, memory: int) -> int:
    """Return the object store's size in bytes. It is a file in memory, so `ulimit -f` bounds it."""
    size = asked or min(int(memory * STORE_FRACTION), LARGEST_DEFAULT_STORE)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit == resource.RLIM_INFINITY:
        return size
    most = limit - limit % resource.getpagesize()
    if most < (asked or 0) or most < _SMALLEST_FILE_LIMIT:
        fix = "lower object_store_memory" if most >= _SMALLEST_FILE_LIMIT else "run where it is higher"
        raise ValueError(
            f"The object store needs a file of {asked or _SMALLEST_FILE_LIMIT:,.0f} bytes in memory, but "
            f"`ulimit -f` limits a file to {limit:,}. Raise that limit, or {fix}."
        )
    return min(size, most)


def memory_scopes() -> list[tuple[int, int]]:
    """Return (used, limit) for the machine and each limited cgroup above us. Any may run out first."""
    machine = _meminfo()
    total = machine["MemTotal"]
    groups = [(_cgroup_used(group), limit) for group, limit in _memory_groups() if limit < total]
    return [(total - machine["MemAvailable"], total), *groups]


def _meminfo() -> dict[str, int]:
    found = re.findall(r"(MemTotal|MemAvailable): +(\d+)", _read(f"{_ROOT}/proc/meminfo"))
    return {name: int(kilobytes) * 1024 for name, kilobytes in found}


def _memory_groups() -> Iterator[tuple[str, int]]:
    for group in _cgroups(_ROOT, "memory"):
        if limit := _positive(_read(f"{group}/memory.max") or _read(f"{group}/memory.limit_in_bytes")):
            yield group, limit


def _cgroup_used(group: str) -> int:
    current = _read(f"{group}/memory.current")
    prefix = "" if current else "total_"  # In v1 only these figures include child groups.
    # Shared memory is on neither file list, so the object store counts as used.
    reclaimable = rf"^{prefix}(?:active_file|inactive_file|slab_reclaimable) (\d+)"
    cache = sum(map(int, re.findall(reclaimable, _read(f"{group}/memory.stat"), re.MULTILINE)))
    return max(0, int(current or _read(f"{group}/memory.usage_in_bytes") or 0) - cache)


def _cpu_quota(group: str) -> int | None:
    words = _read(f"{group}/cpu.max").split()
    if len(words) != 2:
        words = [_read(f"{group}/cpu.cfs_quota_us"), _read(f"{group}/cpu.cfs_period_us")]
    quota, period = map(_positive, words)
    return max(1, quota // period) if quota and period else None


def _slurm_cpus(environ: Mapping[str, str]) -> int | None:
    """A batch script owns all of the job's CPUs on its node. A task of a step owns only its own."""
    on_node = _positive(environ.get("SLURM_CPUS_ON_NODE", ""))
    per_task = _positive(environ.get("SLURM_CPUS_PER_TASK", ""))
    if on_node and per_task and is_slurm_task(environ):
        return min(on_node, per_task)
    return on_node or per_task


def _slurm_memory(environ: Mapping[str, str]) -> int | None:
    per_cpu = _positive(environ.get("SLURM_MEM_PER_CPU", "")) or 0
    megabytes = _positive(environ.get("SLURM_MEM_PER_NODE", "")) or per_cpu * (_slurm_cpus(environ) or 0)
    return megabytes << 20 or None


@functools.cache
def _cgroups(root: str, controller: str) -> list[str]:
    """Return the directories of our cgroup and its visible ancestors, in v1 and v2 alike."""
    paths = {}
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = path
    groups = []
    for line in _read(f"{root}/proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            top, point = map(_unescape, mount.split(" ")[3:5])
            # A container may see its own group mounted as the top, under a path that names the host's.
            below = os.path.relpath(paths[kind], top).split("/")
            names = [] if below[0] in (".", "..") else below
            groups += [os.path.join(root + point, *names[:depth]) for depth in range(len(names) + 1)]
    return groups


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _positive(text: str) -> int | None:
    """Return None for every way to say "no limit": "max", -1, 0, or a file that is not there."""
    return int(text) or None if text.strip().isdecimal() else None


def _read(path: str) -> str:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())
    return ""
