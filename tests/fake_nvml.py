"""GPUs for machines that have none. The real `pynvml` calls a library that is built from fake_nvml.c.

`nvml = FakeNvml(tmp_path, gpus(2))`, and then `nvml.install(monkeypatch)` for this process and its children,
or `nvml.environment` for one child. `nvml.show(cards)` changes what they all see.
"""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

GIB = 1 << 30


def gpu(index, name="NVIDIA H100 80GB HBM3", memory=80 * GIB, **state):
    """Describe a card. `state` may give:

    used, utilization, mode, bad_rows, island, numa, and cores, a list;
    error, which NVML then gives for every call on it;
    processes and mps_clients, as [pid, bytes] pairs;
    mig, a list of instances.
    """
    uuid = f"GPU-{index:x}0c0ffee-0000-1111-2222-333344445555"
    return {"uuid": uuid, "name": name, "memory": memory, **state}


def gpus(count, **details):
    return [gpu(index, **details) for index in range(count)]


def mig(index, memory=10 * GIB):
    uuid = f"MIG-{index:x}0decade-0000-1111-2222-333344445555"
    return {"uuid": uuid, "name": "MIG 1g.10gb", "memory": memory, "utilization": None}


@functools.cache
def _build():
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tempfile.TemporaryDirectory()  # The cache keeps it until this process ends.
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", f"{folder.name}/libnvidia-ml.so.1", source], check=True)
    return folder


class FakeNvml:
    def __init__(self, folder, cards=()):
        self._file, self._events = folder / "nvml-state", []
        search = os.pathsep.join(filter(None, [_build().name, os.environ.get("LD_LIBRARY_PATH")]))
        self.environment = {"LD_LIBRARY_PATH": search, "FAKE_NVML_STATE": str(self._file)}
        self.show(cards)

    def install(self, monkeypatch):
        import pynvml

        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        # This process has already read LD_LIBRARY_PATH.
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(f"{_build().name}/libnvidia-ml.so.1"))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return self

    def show(self, cards, init_error=0, stalled=False):
        """While it is `stalled`, every call blocks. Returns `cards`."""
        self._cards, units = cards, []
        for card in cards:
            units += [(card, -1), *((instance, len(units)) for instance in card.get("mig", ()))]
        processes = [
            (at, is_mps, pid, _figure(used))
            for at, (unit, _) in enumerate(units)
            for is_mps, key in enumerate(("processes", "mps_clients"))
            for pid, used in unit.get(key, ())
        ]
        uuids = [unit["uuid"] for unit, _ in units]
        events = [(uuids.index(uuid), *rest) for uuid, *rest in self._events]
        counts = init_error, int(stalled), len(units), len(processes), len(events)
        rows = [counts, *(_row(*unit) for unit in units), *processes, *events]
        draft = self._file.with_suffix(".new")
        draft.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
        draft.replace(self._file)
        return cards

    def raise_xid(self, card, xid, instance=-1):
        self._events.append((card["uuid"], xid, instance))
        self.show(self._cards)


def _row(unit, parent):
    cores = sum(1 << core for core in unit["cores"]) if "cores" in unit else -1
    return (
        *(unit["uuid"], _figure(unit["memory"]), unit.get("used", 0), cores, parent, unit.get("error", 0)),
        *(
            int("mig" in unit),
            _figure(unit.get("utilization", 0)),
            unit.get("mode", 0),
            unit.get("bad_rows", 0),
        ),
        *(unit.get("island", -1), unit.get("numa", -1), unit["name"]),
    )


def _figure(value):
    return -1 if value is None else value
