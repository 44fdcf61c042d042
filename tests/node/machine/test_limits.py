import asyncio
import os
import resource
import subprocess
import sys

import pytest

from aliquot._node.machine import limits
from aliquot._node.machine.memory_watch import MemoryWatch

GIB = 1 << 30
V2 = {
    "proc/self/cgroup": "0::/jobs/7/step\n",
    "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
}
V1 = {
    "proc/self/cgroup": "4:memory:/slurm/job\n3:cpu,cpuacct:/other\n2:cpuset:/\n0::/\n",
    "proc/self/mountinfo": (
        "31 30 0:27 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "32 30 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "33 30 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    ),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """Make a machine with 16 CPUs and 64 GiB, of which 4 are in use."""

    def lay_out(proc, groups=()):
        meminfo = f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {60 << 20} kB\n"
        under_sys = {f"sys/fs/cgroup/{name}": text for name, text in dict(groups).items()}
        for name, text in {"proc/meminfo": meminfo, **proc, **under_sys}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip("\n") + "\n")

    monkeypatch.setattr(limits, "_ROOT", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    return lay_out


def memory_used():
    """Under the lowest limit."""
    return min(limits.memory_scopes(), key=lambda scope: scope[1])[0]


def test_this_machine_has_cpus_and_memory():
    assert 1 <= limits.cpu_count({}) <= len(os.sched_getaffinity(0))
    assert 0 < memory_used() <= limits.memory_limit({})


def test_a_limit_on_file_size_shrinks_the_default_store_and_is_named_for_a_larger_one(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (GIB + 512, -1))
    assert (limits.store_size(None, 64 * GIB), limits.store_size(GIB // 2, 64 * GIB)) == (GIB, GIB // 2)
    with pytest.raises(ValueError, match=r"`ulimit -f` limits a file to 1,073,742,336.*object_store_memory"):
        limits.store_size(2 * GIB, 64 * GIB)


def test_without_cgroups_affinity_and_the_machine_are_the_limits(lay_out):
    lay_out({})

    assert (limits.cpu_count({}), limits.memory_limit({}), memory_used()) == (16, 64 * GIB, 4 * GIB)


def test_v2_limits_come_from_ancestors_and_cache_is_not_counted(lay_out):
    groups = {
        "jobs/7/step/cpu.max": "max 100000",
        "jobs/7/cpu.max": "350000 100000",
        "jobs/cpu.max": "800000 100000",
        "jobs/7/step/memory.max": "max",
        "jobs/7/memory.max": 8 * GIB,
        "jobs/7/memory.current": 7 * GIB,
        "jobs/7/memory.stat": f"file {6 * GIB}\nshmem {GIB}\ninactive_file {3 * GIB}\nactive_file {2 * GIB}",
    }
    lay_out(V2, groups)

    assert (limits.cpu_count({}), limits.memory_limit({}), memory_used()) == (3, 8 * GIB, 2 * GIB)


def test_v1_controllers_each_follow_their_own_path(lay_out):
    groups = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/other/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/other/cpu.cfs_period_us": 100000,
        "memory/slurm/job/memory.limit_in_bytes": 9223372036854771712,
        "memory/slurm/memory.limit_in_bytes": 4 * GIB,
        "memory/slurm/memory.usage_in_bytes": 3 * GIB,
        "memory/slurm/memory.stat": f"inactive_file 5\ntotal_inactive_file {2 * GIB}",
    }
    lay_out(V1, groups)

    assert (limits.cpu_count({}), limits.memory_limit({}), memory_used()) == (1, 4 * GIB, GIB)


def test_a_container_whose_own_group_is_the_mount_is_limited_by_it(lay_out):
    proc = {
        "proc/self/cgroup": "4:memory:/docker/abc\n",
        "proc/self/mountinfo": "31 30 0:27 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
    }
    lay_out(proc, {"memory/memory.limit_in_bytes": 2 * GIB})

    assert limits.memory_limit({}) == 2 * GIB


FOUR_TASKS = {"SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "2", "SLURM_MEM_PER_CPU": "1024"}


@pytest.mark.parametrize(
    ("environ", "cpus", "gibibytes"),
    [
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_NODE": "4096"}, 8, 4),
        (FOUR_TASKS, 8, 8),
        (FOUR_TASKS | {"SLURM_STEP_NUM_TASKS": "4"}, 2, 2),
        ({"SLURM_CPUS_ON_NODE": "64", "SLURM_MEM_PER_NODE": "0"}, 16, 64),
        ({"SLURM_CPUS_PER_TASK": "", "SLURM_MEM_PER_CPU": "1024"}, 16, 64),
    ],
)
def test_slurms_allocation_is_a_limit(lay_out, environ, cpus, gibibytes):
    lay_out({})

    assert (limits.cpu_count(environ), limits.memory_limit(environ)) == (cpus, gibibytes * GIB)


async def first_pressure(environ):
    pressure = asyncio.get_running_loop().create_future()

    def on_pressure(used, limit):
        watch.stop()
        pressure.set_result((used, limit))

    watch = MemoryWatch(on_pressure, environ)
    watch.start()
    return await asyncio.wait_for(pressure, 30)


async def test_the_watch_reports_the_group_that_is_nearly_full_though_another_has_a_lower_limit(lay_out):
    groups = {
        "jobs/7/memory.max": 8 * GIB,
        "jobs/7/memory.current": GIB,
        "jobs/memory.max": 32 * GIB,
        "jobs/memory.current": 31 * GIB,
    }
    lay_out(V2, groups)

    assert await first_pressure({}) == (31 * GIB, 32 * GIB)


async def test_the_threshold_can_be_lowered(lay_out):
    lay_out({})

    assert await first_pressure({"ALIQUOT_MEMORY_THRESHOLD": "0.05"}) == (4 * GIB, 64 * GIB)


async def test_a_limit_in_the_environment_counts_our_descendants():
    source = "import sys; held = b'x' * 60_000_000; sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE):
        used, limit = await first_pressure({"ALIQUOT_MEMORY_LIMIT": "50000000"})

    assert used > 0.95 * limit and limit == 50_000_000


async def test_checks_are_rare_with_much_headroom_and_frequent_with_little(lay_out):
    watch = MemoryWatch(lambda used, limit: None, {})
    pauses = []
    watch._check_after = pauses.append
    lay_out({})
    watch._check()
    lay_out({"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {4 << 20} kB"})
    watch._check()

    assert pauses[0] == 5 and pauses[1] < 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("THRESHOLD", "95"), ("THRESHOLD", "nan"), ("THRESHOLD", "0"), ("LIMIT", "8G"), ("LIMIT", "-1")],
)
def test_a_bad_memory_setting_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"ALIQUOT_MEMORY_{name}='{value}'"):
        MemoryWatch(print, {f"ALIQUOT_MEMORY_{name}": value})
