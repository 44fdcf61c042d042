"""What each framework is told. The frameworks here only take notes; test_on_device.py has the real ones."""

import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from unittest import mock

import pytest

from aliquot._core import WHOLE
from aliquot._node.machine.devices import Device
from aliquot._node.machine.gpu_budgets import allowance_for
from aliquot._node.machine.gpu_drivers import Card
from aliquot._wire.specs import Identity
from aliquot._worker.frameworks import caps, imports
from tests.fake_nvml import GIB

JAX, NEWER_JAX, CUPY = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION", "CUPY_GPU_MEMORY_LIMIT"
CARD = Device("0", Card("GPU-0", "H100", 80 * GIB))

TORCH = """
from contextlib import nullcontext
class cuda:
    count, queued, fractions, device = 3, [], {}, nullcontext
    _lazy_call = queued.append
    def device_count(): return cuda.count
    def set_per_process_memory_fraction(fraction, device): cuda.fractions[device] = fraction
"""
TENSORFLOW = """
class config:
    limits, LogicalDeviceConfiguration = {}, dict
    set_logical_device_configuration = limits.__setitem__
    def list_physical_devices(kind): return [f"{kind}:{n}" for n in range(3)]
"""


@pytest.fixture
def frameworks(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(imports, "_finder", imports._Finder())
    for name, source in {"torch": TORCH, "tensorflow": TENSORFLOW}.items():
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setitem(sys.modules, name, None)  # So that what was there comes back.
        del sys.modules[name]
    return Identity(1, 1, 1, "", b"", visible_gpus=(2, 5, 7), gpu_caps=((5, 20 * GIB, 80 * GIB),))


@pytest.mark.parametrize("preloaded", [False, True])
def test_pytorch_is_capped_on_the_held_device_when_cuda_starts(frameworks, preloaded):
    if preloaded:
        importlib.import_module("torch")
    caps.install(frameworks)
    cuda = importlib.import_module("torch").cuda

    assert cuda.fractions == {}
    (start,) = cuda.queued
    start()
    assert cuda.fractions == {1: 0.25}


@pytest.mark.slow
def test_the_real_pytorch_takes_the_calls_that_cap_it(monkeypatch):
    cuda = pytest.importorskip("torch").cuda
    monkeypatch.setattr(imports, "around", mock.Mock())
    for name, value in {"_initialized": False, "_queued_calls": [], "device_count": lambda: 1}.items():
        monkeypatch.setattr(cuda, name, value)
    for name in ("device", "set_per_process_memory_fraction"):
        monkeypatch.setattr(cuda, name, mock.create_autospec(getattr(cuda, name)))

    caps.install(Identity(1, 1, 1, "", b"", visible_gpus=(0,), gpu_caps=((0, 20 * GIB, 80 * GIB),)))
    ((start, _),) = cuda._queued_calls
    start()

    cuda.set_per_process_memory_fraction.assert_called_once_with(0.25, 0)


def test_a_program_that_narrows_its_device_list_is_still_capped(frameworks):
    caps.install(frameworks)
    cuda = importlib.import_module("torch").cuda
    cuda.count = 1
    cuda.queued[0]()

    assert cuda.fractions == {0: 0.25}


def test_tensorflow_is_capped_at_its_import_and_not_when_it_is_only_looked_for(frameworks):
    caps.install(frameworks)
    assert importlib.util.find_spec("tensorflow") and "tensorflow" not in sys.modules
    tensorflow = importlib.import_module("tensorflow")

    assert tensorflow.config.limits == {"GPU:1": [{"memory_limit": 20 * 1024}]}
    assert type(tensorflow.__loader__) is type(tensorflow.__spec__.loader) is SourceFileLoader


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        ({}, {JAX: "0.25", CUPY: str(20 * GIB)}),
        ({JAX: ".9", CUPY: "0"}, {JAX: "0.25", CUPY: str(20 * GIB)}),
        ({JAX: ".1", CUPY: "12.5%"}, {JAX: "0.1", CUPY: str(10 * GIB)}),
        ({NEWER_JAX: ".9", CUPY: "1000"}, {NEWER_JAX: "0.25", CUPY: "1000"}),
    ],
)
def test_jax_and_cupy_get_the_lower_of_the_cap_and_the_users_own(users, expected):
    settings = {"ALIQUOT_GPU_OVERHEAD_MIB": "1024", **users}
    variables = allowance_for([CARD], [(0, 2625)], 21 * GIB, settings).variables

    assert {name: variables[name] for name in (JAX, NEWER_JAX, CUPY) if name in variables} == expected


def test_a_small_budget_keeps_half_for_the_framework_and_fractions_are_of_the_real_card():
    shrunk = Device("0", CARD.card, offered=2 * GIB)
    allowance = allowance_for([shrunk], [(0, WHOLE // 2)], 0, {"ALIQUOT_GPU_CAP": "true"})

    assert (allowance.budgets, allowance.caps) == ({0: GIB}, ((0, GIB // 2, 80 * GIB),))


def test_a_logical_gpu_with_no_size_has_no_budget_and_no_cap():
    allowance = allowance_for([Device("0", Card(None, None, None))], [(0, 1)], 0, {"ALIQUOT_GPU_CAP": "1"})

    assert (allowance.budgets, allowance.caps, allowance.variables) == ({}, (), {})
