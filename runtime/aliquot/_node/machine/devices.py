"""Which GPUs this node offers, under which ids, and how a worker is made to see only its own."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from aliquot._node.machine import gpu_drivers
from aliquot._node.machine.gpu_drivers import Card, DriverError
from aliquot._wire.tuples import NamedTuple

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"

_ORDER = "CUDA_DEVICE_ORDER"
_IGNORED_XIDS = "ALIQUOT_GPU_IGNORED_XIDS"
_NO_DEVICES = re.compile(r"-\d+|NoDevFiles|none|void|", re.IGNORECASE)
_UNKNOWN = Card(None, None, None)


class Device(NamedTuple):
    id: str
    card: Card  # A logical device's has no UUID.
    offered: int = 0  # The size that the user gave it, if any.

    @property
    def size(self) -> int:
        """The bytes that its shares divide, or 0 if that is unknown."""
        return self.offered or self.card.memory or 0


class Inventory(NamedTuple):
    devices: tuple[Device, ...]
    from_list: bool  # The ids are a visible-devices list's (or MIG names), not our own 0, 1, 2...
    env: dict[str, str]  # What every worker needs.
    warnings: tuple[str, ...]
    variable: str = CUDA  # The variable that the ids are meant for.
    ignored_xids: frozenset[int] = frozenset()  # Errors that the user does not want a card dropped for.


def detect_devices(num_gpus: int | None, environ: Mapping[str, str], autoscaled: bool = False) -> Inventory:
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
            advice = "Check it with nvidia-smi; after an upgrade of the driver or the kernel, reboot"
            return _without_driver(f"NVIDIA's driver does not answer ({error}). {advice}", wanted)
        nvidia = None
    if nvidia is None and gpu_drivers.is_hidden_on_wsl():
        advice = "Remove NVIDIA's Linux driver packages, or put /usr/lib/wsl/lib first in LD_LIBRARY_PATH"
        return _without_driver(f"NVML finds no driver, though WSL offers one. {advice}", wanted)
    amd = None if nvidia else gpu_drivers.amd_cards()
    variable = CUDA if nvidia else _id_variable(environ, has_amd=bool(amd))
    cards = nvidia or amd or []
    listed = ("", []) if wanted == 0 else _visible_list(variable, environ, warnings)
    if listed is None:
        devices, from_list = _number(cards, wanted, warnings)
        env = {_ORDER: "PCI_BUS_ID"} if nvidia else {}
        if autoscaled:
            _refuse_stand_ins(len(devices), cards)
    else:
        # Unless told otherwise CUDA numbers the fastest first, which only equal cards keep in PCI order.
        ordered = not nvidia or environ.get(_ORDER) == "PCI_BUS_ID" or _all_alike(cards)
        devices, from_list = _look_up(*listed, cards, wanted, ordered, warnings), bool(listed[0])
        # Workers inherit a driver's variables, and under another order the ids would mean other cards.
        env = {_ORDER: environ.get(_ORDER) or "FASTEST_FIRST"} if nvidia and not _all_alike(cards) else {}
        if not ordered and any(device.id.isdigit() for device in devices):
            warnings.append(
                f"{listed[0]} counts unlike cards in CUDA's own order, which the driver does not tell. So "
                f"they take no work that asks for gpu_memory or an accelerator_type, and their health is not "
                f"checked. List UUIDs, or set {_ORDER}=PCI_BUS_ID and count as nvidia-smi does."
            )
    warnings += _cautions(devices)
    return Inventory(tuple(devices), from_list, env, tuple(warnings), variable, _ignored_xids(environ))


def _ignored_xids(environ: Mapping[str, str]) -> frozenset[int]:
    text = environ.get(_IGNORED_XIDS, "")
    if not all(map(str.isdecimal, numbers := text.replace(",", " ").split())):
        raise ValueError(f"{_IGNORED_XIDS}={text!r} cannot be used. List numbers, as in 74,119.")
    return frozenset(map(int, numbers))


def _without_driver(problem: str, wanted: int | None) -> Inventory:
    """The real GPUs are unusable, and logical ones in their place would take work that then fails."""
    if wanted:
        raise ValueError(f"num_gpus={wanted}, but {problem}. To run without GPUs, give num_gpus=0.")
    return Inventory((), False, {}, (f"This node offers no GPU: {problem}.",) if wanted is None else ())


def _refuse_stand_ins(count: int, cards: list[Card]) -> None:
    """Nobody reads an autoscaled node's warnings, and its missing GPU is a fault, not a wish."""
    usable = len(_usable(cards))
    if count > usable and (cards or gpu_drivers.has_nvidia_hardware()):
        raise ValueError(
            f"This node was started for {count} GPU(s), but its driver shows {usable}. "
            f"Check the machine with nvidia-smi, and the GPU count of its node type."
        )


def _cautions(devices: list[Device]) -> Iterator[str]:
    if len(models := dict.fromkeys(device.card.model for device in devices if device.card.model)) > 1:
        yield (
            f"This node has GPUs of several models ({', '.join(models)}). Work may get any of them, "
            f"unless it names an accelerator_type."
        )
    if exclusive := [device.id for device in devices if device.card.exclusive]:
        yield (
            f"GPU {', '.join(exclusive)}: the compute mode is Exclusive Process, so without MPS a second "
            f"share of one cannot start CUDA. Ask for whole GPUs, or run `nvidia-smi -c DEFAULT`."
        )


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
    sized = []
    for device, size in zip(devices, itertools.cycle(sizes)):
        if device.card.memory and size > device.card.memory:
            raise ValueError(
                f"gpu_memory gives GPU {device.id} {size:,} bytes, but it has only {device.card.memory:,}. "
                f"Leave gpu_memory out to offer all of it."
            )
        sized.append(device._replace(offered=size))
    return inventory._replace(devices=tuple(sized))


def by_uuid(inventory: Inventory) -> Inventory:
    """For use once a card has failed, since CUDA may or may not count it."""
    named = (device._replace(id=device.card.uuid or device.id) for device in inventory.devices)
    return inventory._replace(devices=tuple(named))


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
    units = _usable(cards)
    count = len(units) if wanted is None else min(wanted, len(units)) if faults else wanted
    if 0 < len(units) < count:
        warnings.append(
            f"num_gpus={count}, but this machine has {len(units)} GPU(s). The other {count - len(units)} "
            f"are logical: work placed on them finds no device. Leave num_gpus out to use the real ones."
        )
    units = (units + [_UNKNOWN] * count)[:count]
    ids = [unit.uuid if named and unit.uuid else str(index) for index, unit in enumerate(units)]
    return list(map(Device, ids, units)), named


def _usable(cards: list[Card]) -> list[Card]:
    return [unit for card in cards if not card.fault for unit in card.instances or (card,)]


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
        if card.uuid and any(device.card.uuid == card.uuid for device in devices):
            raise _repeated(setting, card.uuid)
        if card.uuid and id.isdigit() and any(other.fault for other in cards):
            id = card.uuid
        devices.append(Device(id, card))
    return devices


def _find(id: str, cards: list[Card], ordered: bool) -> Card | None:
    if id.isdigit():
        return None if int(id) >= len(cards) else cards[int(id)] if ordered else _UNKNOWN
    if id.startswith("MIG-GPU-"):  # The older form: MIG-<the card's UUID>/<instance>/<compute instance>.
        parent = _find(id.removeprefix("MIG-").partition("/")[0], cards, ordered)
        return parent and parent._replace(uuid=None, memory=None, instances=())
    units = [unit for card in cards for unit in (card, *card.instances)]
    matches = [unit for unit in units if unit.uuid and unit.uuid.lower().startswith(id.lower())]
    return matches[0] if len(matches) == 1 else None


def _all_alike(cards: list[Card]) -> bool:
    return len({(card.model, card.memory) for card in cards if card.uuid}) <= 1
