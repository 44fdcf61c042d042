"""Which GPUs this node offers, under which ids, and how a worker is made to see only its own."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from aliquot._node.machine import gpu_drivers
from aliquot._node.machine.gpu_drivers import Card, DriverError, ask

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"

_NO_DEVICES = re.compile(r"-\d+|NoDevFiles|none|void|", re.IGNORECASE)
_UNKNOWN = Card(None, None, None)


@dataclass(frozen=True)
class Device:
    id: str
    uuid: str | None
    model: str | None  # The short name in the accelerator_type:<model> resource.
    memory: int | None


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Device, ...]
    from_list: bool  # The ids are a visible-devices list's (or MIG names), not our own 0, 1, 2...
    env: dict[str, str]  # What every worker needs.
    warnings: tuple[str, ...]
    variable: str = CUDA  # The variable that the ids are meant for.


def detect_devices(num_gpus: int | None, environ: Mapping[str, str]) -> Inventory:
    """Return `num_gpus` devices, or for None all that a process with `environ` can use."""
    if num_gpus is not None and not (0 <= num_gpus < float("inf") and num_gpus == int(num_gpus)):
        raise ValueError(
            f"num_gpus={num_gpus!r} is not a count of devices. Give a node a whole number, 0 or more; "
            f"tasks and actors can then ask for fractions of each."
        )
    wanted = None if num_gpus is None else int(num_gpus)
    warnings: list[str] = []
    try:
        nvidia = gpu_drivers.nvidia_cards()
    except DriverError as error:
        if not gpu_drivers.amd_cards():
            return _without_driver(error, wanted)
        nvidia = None
    if nvidia is None and gpu_drivers.is_hidden_on_wsl():
        warnings.append(
            "NVML finds no driver, though WSL offers one. Remove NVIDIA's Linux driver packages, "
            "or put /usr/lib/wsl/lib first in LD_LIBRARY_PATH."
        )
    amd = None if nvidia else gpu_drivers.amd_cards()
    variable = CUDA if nvidia else _id_variable(environ, has_amd=bool(amd))
    cards = nvidia or amd or []
    listed = ("", []) if wanted == 0 else _visible_list(variable, environ, warnings)
    if listed is None:
        devices, from_list = _number(cards, wanted, warnings)
        env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if nvidia else {}
    else:
        # Unless told otherwise CUDA numbers the fastest first, which only equal cards keep in PCI order.
        ordered = not nvidia or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or _all_alike(cards)
        devices, from_list, env = _look_up(*listed, cards, wanted, ordered, warnings), bool(listed[0]), {}
    if len(models := dict.fromkeys(device.model for device in devices if device.model)) > 1:
        warnings.append(
            f"This node has GPUs of several models ({', '.join(models)}), and work may get any of them. "
            f"To use one model only, list its GPUs in {variable}."
        )
    return Inventory(tuple(devices), from_list, env, tuple(warnings), variable)


def _without_driver(error: DriverError, wanted: int | None) -> Inventory:
    """The real GPUs are unusable, and logical ones in their place would take work that then fails."""
    problem = f"NVIDIA's driver does not answer ({error})"
    advice = "Check it with nvidia-smi; after a driver upgrade, reboot"
    if wanted:
        raise ValueError(f"num_gpus={wanted}, but {problem}. {advice}. To run without GPUs, give num_gpus=0.")
    warnings = (f"{problem}, so this node offers no GPU. {advice}.",) if wanted is None else ()
    return Inventory((), False, {}, warnings)


def with_sizes(inventory: Inventory, sizes: Sequence[int]) -> Inventory:
    """Give logical GPUs a size, or offer less of real ones. One size stands for all."""
    if not sizes:
        return inventory
    devices = inventory.devices
    if len(sizes) not in (1, len(devices)) or not devices:
        raise ValueError(
            f"gpu_memory gives {len(sizes)} size(s), but this node has {len(devices)} GPU(s). "
            f"Give one size for all or one for each, and num_gpus if the GPUs are logical."
        )
    pairs = list(zip(devices, itertools.cycle(sizes)))
    for device, size in pairs:
        if device.memory and size > device.memory:
            raise ValueError(
                f"gpu_memory gives GPU {device.id} {size:,} bytes, but it has only {device.memory:,}. "
                f"Leave gpu_memory out to offer all of it."
            )
    return replace(inventory, devices=tuple(replace(device, memory=size) for device, size in pairs))


def device_environment(inventory: Inventory, positions: Sequence[int]) -> dict[str, str | None]:
    """Return the variables (None: unset) under which a process sees exactly these devices."""
    ids = ",".join(inventory.devices[position].id for position in positions)
    if inventory.variable == CUDA:
        return {**inventory.env, CUDA: ids}
    env: dict[str, str | None] = {**inventory.env, "GPU_DEVICE_ORDINAL": None}
    if not positions:
        return {**env, ROCR: "", HIP: "-1", CUDA: ""}  # HIP may take an empty list for an unset one.
    if inventory.variable == HIP:
        return {**env, HIP: ids, CUDA: ids}
    # AMD filters twice: the second list indexes what the first one leaves.
    remaining = ",".join(map(str, range(len(positions))))
    return {**env, ROCR: ids, HIP: remaining, CUDA: remaining}


def _id_variable(environ: Mapping[str, str], has_amd: bool) -> str:
    # Slurm copies one list into every vendor's variable, so such a copy does not point to AMD.
    if not has_amd and all(environ.get(name) in (None, environ.get(CUDA)) for name in (HIP, ROCR)):
        return CUDA
    return ROCR if ROCR in environ else HIP


def _visible_list(
    variable: str, environ: Mapping[str, str], warnings: list[str]
) -> tuple[str, list[str]] | None:
    """Return the setting, for messages, and the ids that it leaves; None if no list is set."""
    inner = HIP if variable != CUDA and HIP in environ else CUDA
    outer = ROCR if variable == ROCR else inner
    if outer not in environ:
        return None
    setting = f"{outer}={environ[outer]!r}"
    ids = _parse(setting, environ[outer], warnings)
    if environ.get(inner) in (None, environ[outer]):
        return setting, ids
    setting = f"{inner}={environ[inner]!r} within {setting}"
    picks = _parse(setting, environ[inner], warnings)
    if not all(pick.isdigit() and int(pick) < len(ids) for pick in picks):
        raise ValueError(
            f"{setting} names a GPU that is not there: {inner} counts from 0 among the "
            f"{len(ids)} that {ROCR} leaves. Set only one of the two."
        )
    return setting, [ids[int(pick)] for pick in picks]


def _parse(setting: str, value: str, warnings: list[str]) -> list[str]:
    """Read a list as CUDA does: it ends at the first entry that names no device."""
    entries = [entry.strip() for entry in value.split(",")]
    ids: list[str] = []
    for position, entry in enumerate(entries):
        if re.fullmatch(r"\+?[0-9]+", entry):
            entry = str(int(entry))
        elif not re.fullmatch(r"(GPU|MIG)-[\w/-]+", entry):
            if any(entries[position + 1 :]) or not _NO_DEVICES.fullmatch(entry):
                warnings.append(
                    f"{setting} ends at {entry!r}, which is not an index, a GPU-<uuid> or a MIG name. "
                    f"That leaves {len(ids)} GPU(s); correct the list to use more."
                )
            break
        if entry in ids:
            raise _repeated(setting, entry)
        ids.append(entry)
    return ids


def _repeated(setting: str, device: str) -> ValueError:
    return ValueError(
        f"{setting} names GPU {device} twice, so it could be granted twice over. "
        f"List each device once, and share one with a fraction such as num_gpus=0.5."
    )


def _number(cards: list[Card], wanted: int | None, warnings: list[str]) -> tuple[list[Device], bool]:
    """Give ids to the devices of a machine with no list. Also say whether they are names."""
    faults = [_left_out(str(index), card) for index, card in enumerate(cards) if card.fault]
    warnings += faults
    # No index reaches a MIG instance, and CUDA may or may not count a card that it cannot use.
    named = bool(faults) or any(card.instances for card in cards)
    units = [unit for card in cards if not card.fault for unit in card.instances or (card,)]
    count = len(units) if wanted is None else min(wanted, len(units)) if faults else wanted
    if 0 < len(units) < count:
        warnings.append(
            f"num_gpus={count}, but this machine has {len(units)} GPU(s). The other {count - len(units)} "
            f"are logical: work placed on them finds no device. Leave num_gpus out to use the real ones."
        )
    units = (units + [_UNKNOWN] * count)[:count]
    ids = [unit.uuid if named and unit.uuid else str(index) for index, unit in enumerate(units)]
    return [
        Device(id, unit.uuid, unit.model, unit.memory) for id, unit in zip(ids, units, strict=True)
    ], named


def _left_out(id: str, card: Card) -> str:
    return f"GPU {id} gets no work, because {card.fault}. Check it with nvidia-smi."


def _look_up(
    setting: str, ids: list[str], cards: list[Card], wanted: int | None, ordered: bool, warnings: list[str]
) -> list[Device]:
    if wanted is not None and wanted > len(ids):
        raise ValueError(
            f"num_gpus={wanted}, but {setting} leaves only {len(ids)} GPU(s). "
            f"Ask for at most {len(ids)}, or list more devices there, or unset it."
        )
    devices: list[Device] = []
    for id in ids[:wanted]:
        card = _find(id, cards, ordered) if cards else _UNKNOWN
        if card is None:
            outcome = "the list ends there" if wanted is None else "work placed on it finds no device"
            warnings.append(f"{setting}: {id} matches none of the {len(cards)} GPU(s) here, so {outcome}.")
            if wanted is None:
                break
            card = _UNKNOWN
        if card.fault:
            warnings.append(_left_out(id, card))
            continue
        if card.uuid and any(device.uuid == card.uuid for device in devices):
            raise _repeated(setting, card.uuid)
        if card.uuid and id.isdigit() and any(other.fault for other in cards):
            id = card.uuid
        devices.append(Device(id, card.uuid, card.model, card.memory))
    return devices


def _find(id: str, cards: list[Card], ordered: bool) -> Card | None:
    if id.isdigit():
        return None if int(id) >= len(cards) else cards[int(id)] if ordered else _UNKNOWN
    if id.startswith("MIG-GPU-"):  # The older form: MIG-<the card's UUID>/<instance>/<compute instance>.
        parent = _find(id.removeprefix("MIG-").partition("/")[0], cards, ordered)
        return parent and Card(None, parent.model, None)
    units = [unit for card in cards for unit in (card, *card.instances)]
    matches = [unit for unit in units if unit.uuid and unit.uuid.lower().startswith(id.lower())]
    return matches[0] if len(matches) == 1 else None


def _all_alike(cards: list[Card]) -> bool:
    return len({(card.model, card.memory) for card in cards if card.uuid}) <= 1


class DeviceMonitor:
    """Reads each device's present load from NVML."""

    def __init__(self, inventory: Inventory) -> None:
        self._uuids = [device.uuid if inventory.variable == CUDA else None for device in inventory.devices]
        self._nvml: Any = None

    def sample(self) -> list[dict[str, Any] | None]:
        """Return one entry per device, None where NVML does not answer.

        Memory is in bytes. Utilization is in percent, or None on a device that has no such figure (MIG).
        """
        if self._nvml is None and any(self._uuids):
            try:
                self._nvml = gpu_drivers.open_nvml()
            except DriverError:
                return [None] * len(self._uuids)
        return [self._sample(uuid) if uuid and self._nvml else None for uuid in self._uuids]

    def _sample(self, uuid: str) -> dict[str, Any] | None:
        nvml = self._nvml
        handle = ask(nvml, nvml.nvmlDeviceGetHandleByUUID, uuid)
        memory = None if handle is None else gpu_drivers.memory_of(nvml, handle)
        if memory is None:
            return None
        rates = ask(nvml, nvml.nvmlDeviceGetUtilizationRates, handle)
        processes = ask(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
        return {
            "memory_used": memory[0],
            "memory_total": memory[1],
            "utilization": rates.gpu if rates else None,
            "processes": {process.pid: process.usedGpuMemory or 0 for process in processes},
        }
