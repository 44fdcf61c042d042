"""A stand-in for `pynvml`, for machines without GPUs.

In this process: `monkeypatch.setitem(sys.modules, "pynvml", FakeNvml(gpus(2)))`.
In a child process: add `child_environment(tmp_path, gpus(2))` to its environment.
"""

import json
import os
import shutil
from types import SimpleNamespace

GIB = 1 << 30


def gpu(index, name="NVIDIA H100 80GB HBM3", memory=80 * GIB, **state):
    """Describe a card. `state` may give used, utilization, processes ([pid, bytes] pairs), mig or lost."""
    return {
        "uuid": f"GPU-{index:x}0c0ffee-0000-1111-2222-333344445555",
        "name": name,
        "memory": memory,
        **state,
    }


def gpus(count, **details):
    return [gpu(index, **details) for index in range(count)]


def mig(index, memory=10 * GIB):
    return {
        "uuid": f"MIG-{index:x}0decade-0000-1111-2222-333344445555",
        "memory": memory,
        "utilization": None,
    }


def child_environment(directory, cards):
    """Return the variables under which a new interpreter finds these cards."""
    shutil.copy(__file__, directory / "fake_nvml.py")
    (directory / "sitecustomize.py").write_text(
        "import json, sys, fake_nvml\n"
        f"sys.modules['pynvml'] = fake_nvml.FakeNvml(json.loads({json.dumps(cards)!r}))\n"
    )
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))}


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(f"NVML error {value}")
        self.value = value


class FakeNvml:
    NVMLError = NVMLError
    NVML_ERROR_UNINITIALIZED = 1
    NVML_ERROR_NOT_SUPPORTED = 3
    NVML_ERROR_NOT_FOUND = 6
    NVML_ERROR_DRIVER_NOT_LOADED = 9
    NVML_ERROR_LIBRARY_NOT_FOUND = 12
    NVML_ERROR_GPU_IS_LOST = 15
    NVML_ERROR_LIB_RM_VERSION_MISMATCH = 18
    NVML_DEVICE_MIG_ENABLE = 1

    def __init__(self, cards, init_error=None):
        self.cards = cards
        self.init_error = init_error
        self.users = 0

    def nvmlInit(self):
        if self.init_error:
            raise NVMLError(self.init_error)
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetCount(self):
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self._handle(self.cards[index])

    def nvmlDeviceGetHandleByUUID(self, uuid):
        units = [unit for card in self.cards for unit in (card, *card.get("mig", ()))]
        return self._handle(next((unit for unit in units if unit["uuid"] == uuid), None))

    def nvmlDeviceGetUUID(self, handle):
        return handle["uuid"]

    def nvmlDeviceGetName(self, handle):
        return self._supported(handle.get("name"))

    def nvmlDeviceGetMemoryInfo(self, handle):
        return SimpleNamespace(total=self._supported(handle["memory"]), used=handle.get("used", 0))

    def nvmlDeviceGetUtilizationRates(self, handle):
        return SimpleNamespace(gpu=self._supported(handle.get("utilization", 0)))

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in handle.get("processes", ())]

    def nvmlDeviceGetMigMode(self, handle):
        self._supported(handle.get("mig"))
        return [self.NVML_DEVICE_MIG_ENABLE] * 2

    def nvmlDeviceGetMaxMigDeviceCount(self, handle):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index):
        return self._handle(handle["mig"][index] if index < len(handle["mig"]) else None)

    def _handle(self, unit):
        if not self.users:
            raise NVMLError(self.NVML_ERROR_UNINITIALIZED)
        if unit is None:
            raise NVMLError(self.NVML_ERROR_NOT_FOUND)
        if unit.get("lost"):
            raise NVMLError(self.NVML_ERROR_GPU_IS_LOST)
        return unit

    def _supported(self, value):
        if value is None:
            raise NVMLError(self.NVML_ERROR_NOT_SUPPORTED)
        return value


# Moves to tests/node/machine/ next; please give tests/fake_nvml* to gpu in OWNERS instead of applying this hunk, and I will rewrite it in place.
