"""One node's GPUs at run time: what each worker may use, what it does use, and which have failed."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aliquot._node.machine.devices import CUDA, Inventory, by_uuid
from aliquot._node.machine.gpu_budgets import Allowance, allowance_for
from aliquot._wire import messages

if TYPE_CHECKING:
    from aliquot._node.machine.gpu_watch import GpuWatch, Load, Reading

_NOTHING = Allowance()


class Gpus:
    def __init__(
        self, inventory: Inventory, keepers: Callable[[], Mapping[int, int]], report: Callable[[Any], None]
    ) -> None:
        """`keepers` gives the worker under each keeper's pid, which is the root of its process tree."""
        self.inventory = inventory  # With the ids that a new worker must be given.
        self._keepers, self._report = keepers, report
        self._allowances: dict[int, Allowance] = {}
        self._capped: set[int] = set()
        self._over: set[tuple[int, int]] = set()  # The workers and devices that were, at the last reading.
        self._warned: set[int] = set()
        self._failures: list[messages.DeviceFailed] = []
        self._watch: GpuWatch | None = None

    def start_watching(self) -> None:
        inventory = self.inventory
        uuids = [device.card.uuid for device in inventory.devices]
        if inventory.variable == CUDA and any(uuids):
            from aliquot._node.machine import gpu_watch

            self._watch = gpu_watch.GpuWatch(gpu_watch.Gauge(uuids, inventory.ignored_xids), self._on_reading)
            self._watch.wants_loads = bool(self._capped)

    def admit(self, worker: messages.StartWorker, settings: Mapping[str, str]) -> Allowance:
        """What a starting worker may use. Raises ValueError if one of its settings is bad."""
        if not worker.gpu_shares:
            return _NOTHING
        with_nodes = ChainMap(settings, os.environ)  # type: ignore[arg-type]
        allowance = allowance_for(self.inventory.devices, worker.gpu_shares, worker.gpu_memory, with_nodes)
        self._allowances[worker.worker] = allowance
        if allowance.caps:
            self._capped.add(worker.worker)
            if self._watch:
                self._watch.wants_loads = True
        return allowance

    def forget(self, worker: int) -> None:
        if self._allowances.pop(worker, None):
            self._capped.discard(worker)
            self._warned.discard(worker)
            if self._watch:
                self._watch.wants_loads = bool(self._capped)

    def failures(self) -> Sequence[messages.DeviceFailed]:
        return self._failures

    async def load(self) -> dict[str, Any]:
        """Each device's figures, or None where there are none, and the workers behind their pids."""
        devices = self.inventory.devices
        loads = (self._watch and await self._watch.loads()) or [None] * len(devices)
        return {
            "gpus": [
                load and load._asdict() | {"processes": {each.pid: each.memory for each in load.processes}}
                for load in loads
            ],
            "owners": self._owners(loads),
            "budgets": {id: (each.budgets, bool(each.caps)) for id, each in self._allowances.items()},
            "layout": [(device.size, device.card.numa, device.card.island) for device in devices],
        }

    def close(self) -> None:
        if self._watch:
            self._watch.close()

    def _on_reading(self, reading: Reading) -> None:
        for position, reason in reading.failures.items():
            self.inventory = by_uuid(self.inventory)
            self._failures.append(messages.DeviceFailed(position, reason))
            self._report(self._failures[-1])
        overruns = list(self._overruns(reading.loads)) if self._capped else []
        # Twice in a row, since a keeper may have had another worker when the first reading was taken.
        earlier, self._over = self._over, {(overrun.worker, overrun.device) for overrun in overruns}
        for overrun in overruns:
            is_news = overrun.fatal or overrun.worker not in self._warned
            if is_news and (overrun.worker, overrun.device) in earlier:
                self._warned.add(overrun.worker)
                self._report(overrun)

    def _overruns(self, loads: Sequence[Load | None]) -> Iterator[messages.GpuOverrun]:
        owners = self._owners(loads)
        for worker in self._capped.intersection(owners.values()):
            allowance = self._allowances[worker]
            for position, budget in allowance.budgets.items():
                load = loads[position]
                tree = [each for each in load.processes if owners.get(each.pid) == worker] if load else []
                if (used := sum(process.memory for process in tree)) > budget:
                    spared = max(process.spared for process in tree) if allowance.ends_on_overrun else ""
                    fatal = allowance.ends_on_overrun and not spared
                    yield messages.GpuOverrun(worker, position, used, budget, fatal, spared)

    def _owners(self, loads: Sequence[Load | None]) -> dict[int, int]:
        processes = [process for load in loads if load for process in load.processes]
        keepers = self._keepers() if processes else {}
        return {
            each.pid: keepers[above] for each in processes for above in each.ancestors if above in keepers
        }
