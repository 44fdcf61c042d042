"""Reads each GPU's health and load from NVML, on a thread of its own: a sick driver can stall any call."""

from __future__ import annotations

import asyncio
import ctypes
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from aliquot._node.machine import gpu_drivers, gpu_processes
from aliquot._node.machine.gpu_drivers import DriverError, ask
from aliquot._node.machine.gpu_processes import GpuProcess

PAUSE_SECONDS = 0.5
_PATIENCE_SECONDS = 1.0  # For whoever asks for the load.
_MOST_UNKNOWN_ERRORS = 4  # In a row. A lost card may give only this error, but so may a passing fault.
_NO_INSTANCE = 0xFFFFFFFF

# The errors after which a card needs a reset. Most others, such as 13, 31, 43 and 45, are a program's fault.
FATAL_XIDS = {
    48: "it had an uncorrectable memory error",
    62: "its microcontroller has halted",
    64: "it has bad memory that it could not remap",
    74: "its NVLink has failed",
    79: "it has fallen off the bus",
    95: "it had a memory error that it could not contain",
    119: "its system processor does not answer",
    120: "its system processor has failed",
    140: "it had a memory error that it could not recover from",
}


class Load(NamedTuple):
    memory_used: int
    memory_total: int
    utilization: int | None  # In percent. A MIG instance has no such figure.
    processes: list[GpuProcess]


class Reading(NamedTuple):
    failures: dict[int, str]  # New ones, by position.
    loads: list[Load | None]  # None where NVML does not answer. Empty if none was read.


class Gauge:
    """The calls themselves, any of which may block. A device with no UUID is left alone."""

    def __init__(self, uuids: Sequence[str | None], ignored_xids: Collection[int] = ()) -> None:
        self._uuids = uuids
        self._fatal = {xid: text for xid, text in FATAL_XIDS.items() if xid not in ignored_xids}
        self._nvml: Any = None
        self._events: Any = None
        self._handles: dict[str, Any] = {}
        self._places: dict[int, tuple[int | None, int | None]] = {}  # A card's address, and a MIG instance.
        self._unknown_errors = [0] * len(uuids)
        self._failed: set[int] = set()

    def read(self, with_loads: bool) -> Reading:
        if self._nvml is None and not self._open():
            return Reading({}, [])
        failures = dict(self._fatal_events())
        loads: list[Load | None] = [None] * len(self._uuids)
        for position, uuid in enumerate(self._uuids):
            if uuid is None or position in self._failed or position in failures:
                continue
            try:
                handle = self._handle(uuid)
                memory = gpu_drivers.memory_of(self._nvml, handle)
            except self._nvml.NVMLError as error:
                if self._is_lost(position, error.value):
                    failures[position] = f"the driver cannot reach it ({error})"
                continue
            self._unknown_errors[position] = 0
            if with_loads and memory:
                rates = ask(self._nvml, self._nvml.nvmlDeviceGetUtilizationRates, handle)
                loads[position] = Load(*memory, rates and rates.gpu, gpu_processes.on(self._nvml, handle))
        self._failed.update(failures)
        return Reading(failures, loads if with_loads else [])

    def _open(self) -> bool:
        with suppress(DriverError):
            self._nvml = gpu_drivers.open_nvml()
        if (nvml := self._nvml) is None:
            return False
        self._events = ask(nvml, nvml.nvmlEventSetCreate)
        for position, uuid in enumerate(self._uuids):
            if uuid and self._events is not None:
                with suppress(nvml.NVMLError):  # WSL and virtual GPUs have no events.
                    self._listen(position, uuid)
        return True

    def _handle(self, uuid: str) -> Any:
        if uuid not in self._handles:
            self._handles = gpu_drivers.handles_by_uuid(self._nvml) | self._handles
        if uuid not in self._handles:
            raise self._nvml.NVMLError(self._nvml.NVML_ERROR_UNKNOWN)
        return self._handles[uuid]

    def _listen(self, position: int, uuid: str) -> None:
        nvml, instance = self._nvml, None
        card = self._handle(uuid)
        if uuid.startswith("MIG-"):  # Its events are its card's.
            instance = nvml.nvmlDeviceGetGpuInstanceId(card)
            card = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(card)
        nvml.nvmlDeviceRegisterEvents(card, nvml.nvmlEventTypeXidCriticalError, self._events)
        self._places[position] = _address(card), instance

    def _fatal_events(self) -> Iterator[tuple[int, str]]:
        nvml = self._nvml
        while self._places and (event := ask(nvml, nvml.nvmlEventSetWait_v2, self._events, 0)):
            for position, (card, instance) in self._places.items():
                is_hit = instance is None or event.gpuInstanceId in (instance, _NO_INSTANCE)
                is_new = event.eventData in self._fatal and position not in self._failed
                if is_new and is_hit and card == _address(event.device):
                    yield position, f"{self._fatal[event.eventData]} (Xid {event.eventData})"

    def _is_lost(self, position: int, code: int) -> bool:
        if code == self._nvml.NVML_ERROR_UNKNOWN:
            self._unknown_errors[position] += 1
            return self._unknown_errors[position] >= _MOST_UNKNOWN_ERRORS
        return code in (self._nvml.NVML_ERROR_GPU_IS_LOST, self._nvml.NVML_ERROR_RESET_REQUIRED)


def _address(handle: Any) -> int | None:
    """A handle is a pointer. A card that is gone cannot be asked for its UUID."""
    return ctypes.cast(handle, ctypes.c_void_p).value


class GpuWatch:
    """Calls `on_reading` on the loop twice a second. Readings have loads while `wants_loads` is set."""

    def __init__(self, gauge: Gauge, on_reading: Callable[[Reading], None]) -> None:
        self.wants_loads = False
        self._gauge, self._on_reading = gauge, on_reading
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Future[list[Load | None]] | None = None  # For all who wait for a fresh load.
        self._timer: asyncio.TimerHandle | None = None  # None while the thread is at work.
        self._order: asyncio.Future[list[Load | None]] | None = None
        self._ordered = threading.Semaphore()
        self._closed = False
        # A daemon, and not the loop's executor, so that a stalled call cannot keep the agent from ending.
        threading.Thread(target=self._serve, name="aliquot-nvml", daemon=True).start()

    async def loads(self) -> list[Load | None]:
        """A reading that begins after this call, or nothing if the driver takes too long."""
        answer = self._next = self._next or self._loop.create_future()
        if self._timer is not None:
            self._timer.cancel()
            self._begin()
        await asyncio.wait([answer], timeout=_PATIENCE_SECONDS)
        return answer.result() if answer.done() else []

    def close(self) -> None:
        self._closed = True
        self._ordered.release()

    def _begin(self) -> None:
        self._timer, self._order, self._next = None, self._next, None
        self._ordered.release()

    def _serve(self) -> None:
        while self._ordered.acquire() and not self._closed:
            reading = self._gauge.read(self.wants_loads or self._order is not None)
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._finish, reading)

    def _finish(self, reading: Reading) -> None:
        if self._closed:
            return
        if self._order is not None:
            self._order.set_result(reading.loads)
        self._timer = self._loop.call_later(0 if self._next else PAUSE_SECONDS, self._begin)
        self._on_reading(reading)
