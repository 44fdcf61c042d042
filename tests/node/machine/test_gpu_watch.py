import asyncio
import os

import psutil
import pynvml
import pytest

from aliquot._node.machine import gpu_processes, gpu_watch
from aliquot._node.machine.gpu_watch import Gauge, GpuWatch
from tests.fake_nvml import GIB, FakeNvml, gpu, gpus, mig

NO_SUCH_PID = 1 << 23


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    return FakeNvml(tmp_path).install(monkeypatch)


def gauge_of(units, **options):
    gauge = Gauge([unit and unit["uuid"] for unit in units], **options)
    assert gauge.read(with_loads=False) == ({}, [])
    return gauge


def test_loads_follow_uuids_and_a_logical_gpu_has_none(nvml):
    processes = [[os.getpid(), GIB], [NO_SUCH_PID, None]]
    cards = nvml.show([gpu(0), gpu(1, used=GIB, utilization=40, processes=processes)])

    busy, idle, logical = gauge_of([cards[1], cards[0], None]).read(with_loads=True).loads

    assert (busy[:3], idle, logical) == ((GIB, 80 * GIB, 40), (0, 80 * GIB, 0, []), None)
    assert [(each.pid, each.memory, each.ancestors[:1]) for each in busy.processes] == [
        (os.getpid(), GIB, (os.getppid(),)),
        (NO_SUCH_PID, 0, ()),
    ]


def test_a_gpu_without_memory_of_its_own_keeps_its_other_figures(nvml):
    cards = nvml.show([gpu(0, "NVIDIA GB10", None, utilization=40, processes=[[7, GIB]])])

    (load,) = gauge_of(cards).read(with_loads=True).loads

    assert (load.memory_total, load.utilization) == (psutil.virtual_memory().total, 40)
    assert load.processes[0][:2] == (7, GIB)


@pytest.mark.parametrize(
    ("error", "readings"),
    [
        (pynvml.NVML_ERROR_GPU_IS_LOST, 1),
        (pynvml.NVML_ERROR_RESET_REQUIRED, 1),
        (pynvml.NVML_ERROR_UNKNOWN, 4),
    ],
)
def test_a_lost_card_is_reported_once_and_alone(nvml, error, readings):
    gauge = gauge_of(nvml.show(gpus(3)))
    nvml.show([gpu(0), gpu(1, error=error), gpu(2)])

    found = [gauge.read(with_loads=True) for _ in range(5)]

    assert [list(each.failures) for each in found] == [[1] * (n + 1 == readings) for n in range(5)]
    assert [load is None for load in found[-1].loads] == [False, True, False]


def test_a_card_that_is_lost_before_the_first_reading_fails_alone(nvml):
    cards = nvml.show([gpu(0, error=pynvml.NVML_ERROR_GPU_IS_LOST), gpu(1)])
    gauge = Gauge([card["uuid"] for card in cards])

    assert [at for _ in range(5) for at in gauge.read(with_loads=False).failures] == [0]
    nvml.raise_xid(cards[1], 48)
    assert list(gauge.read(with_loads=False).failures) == [1]


def test_unknown_errors_that_pass_are_no_failure(nvml):
    gauge = gauge_of(nvml.show(gpus(1)))

    for error in [pynvml.NVML_ERROR_UNKNOWN] * 3 + [0] + [pynvml.NVML_ERROR_UNKNOWN] * 3:
        nvml.show([gpu(0, error=error)])
        assert gauge.read(with_loads=False).failures == {}


def test_only_a_fatal_xid_of_one_of_our_cards_is_a_failure(nvml):
    cards = nvml.show(gpus(4))
    gauge = gauge_of(cards[:3], ignored_xids={74})
    for card, xid in [(0, 13), (0, 31), (0, 43), (0, 45), (1, 74), (3, 79), (2, 79)]:
        nvml.raise_xid(cards[card], xid)

    assert gauge.read(with_loads=False).failures == {2: "it has fallen off the bus (Xid 79)"}
    nvml.raise_xid(cards[2], 48)
    assert gauge.read(with_loads=False).failures == {}


def test_an_xid_fails_the_mig_instance_that_it_names_or_else_all_of_the_card(nvml):
    instances = [mig(0), mig(1), mig(2)]
    (card,) = nvml.show([gpu(0, mig=instances)])
    gauge = gauge_of(instances)

    nvml.raise_xid(card, 48, instance=1)
    assert list(gauge.read(with_loads=False).failures) == [1]
    nvml.raise_xid(card, 79)
    assert list(gauge.read(with_loads=False).failures) == [0, 2]


@pytest.mark.parametrize(
    ("on_host", "others", "control_device", "doubted"),
    [
        (True, [[NO_SUCH_PID, GIB]], "/dev/full", False),
        (False, [], os.devnull, False),
        (False, [[NO_SUCH_PID, GIB]], os.devnull, True),
        (False, [], "/dev/full", True),
    ],
)
def test_in_a_container_an_equal_pid_alone_condemns_nobody(
    nvml, monkeypatch, on_host, others, control_device, doubted
):
    monkeypatch.setattr(gpu_processes, "_has_hosts_pids", lambda: on_host)
    monkeypatch.setattr(gpu_processes, "_CONTROL_DEVICE", control_device)
    cards = nvml.show([gpu(0, processes=[[os.getpid(), GIB], *others])])

    with open(os.devnull):
        (load,) = gauge_of(cards).read(with_loads=True).loads

    assert ("container" in load.processes[0].spared) == doubted


async def test_a_stalled_driver_holds_up_neither_the_loop_nor_whoever_asks(nvml, monkeypatch):
    cards = nvml.show(gpus(1))
    read = asyncio.Event()
    watch = GpuWatch(Gauge([cards[0]["uuid"]]), lambda reading: read.set())
    await read.wait()

    with monkeypatch.context() as patch:
        patch.setattr(gpu_watch, "_PATIENCE_SECONDS", 0.05)
        nvml.show(cards, stalled=True)
        assert await watch.loads() == []
    monkeypatch.setattr(gpu_watch, "_PATIENCE_SECONDS", 60)
    nvml.show([gpu(0, used=GIB)])
    assert (await watch.loads())[0].memory_used == GIB
    watch.close()
