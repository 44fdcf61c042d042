"""Refuses at once the work that no bundle of its placement group could ever hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from aliquot._api.options.group import PlacementGroup
from aliquot._core import GPU_MEMORY, WHOLE, from_units
from aliquot._gpu_memory import OPTION, as_asked
from aliquot._wire.specs import Needs
from aliquot._wording import quantity

if TYPE_CHECKING:
    from aliquot._client.client import Client


def check_room(name: str, needs: Needs, group: PlacementGroup, client: Client) -> None:
    try:
        return _check_against(name, needs, group._amounts_on(client))
    except ValueError:
        pass  # Another process may have added bundles since this one last asked.
    _check_against(name, needs, group._amounts_on(client, afresh=True))


def _check_against(name: str, needs: Needs, bundles: Sequence[Mapping[str, int]]) -> None:
    if not bundles:
        return  # It was removed long ago, which its calls will say.
    if max(needs.bundles, default=0) >= len(bundles):
        raise ValueError(
            f"{name} asks for bundle {max(needs.bundles)}, but its placement group has only bundles "
            f"0 to {len(bundles) - 1}."
        )
    part = _part_of_each(name, needs)
    if not needs.bundles and not any(_holds(bundle, part, needs.default_cpu) for bundle in bundles):
        largest = max(bundles, key=lambda bundle: sum(min(bundle.get(key, 0) / part[key], 1) for key in part))
        _refuse(name, part, needs, f"no bundle of its group holds that (the nearest has {_show(largest)})")
    for index in needs.bundles:
        if not bundles[index]:
            raise ValueError(f"{name} asks for bundle {index}, which was removed from its placement group.")
        if not _holds(bundles[index], part, needs.default_cpu):
            _refuse(name, part, needs, f"bundle {index} holds only {_show(bundles[index])}")


def _part_of_each(name: str, needs: Needs) -> dict[str, int]:
    count = len(needs.bundles) or 1
    part = {resource: units // count for resource, units in needs.amounts}
    gpus = dict(needs.amounts).get("GPU", 0)
    if count > 1 and GPU_MEMORY in part:
        raise ValueError(f"{name} spans {count} bundles, but {OPTION} is of one device. Use num_gpus.")
    if count > 1 and (0 in part.values() or (gpus > count * WHOLE and gpus % (count * WHOLE))):
        raise ValueError(
            f"{name} asks for {_show(dict(needs.amounts))}, which does not split over {count} bundles: "
            f"each part must be at least 0.0001, and of GPUs a fraction of one or a whole number."
        )
    return part


def _holds(bundle: Mapping[str, int], amounts: Mapping[str, int], default_cpu: bool) -> bool:
    """Bytes and fractions compare only on a card, so between those the controller has the last word."""
    offer = dict(bundle)
    if GPU_MEMORY in bundle:
        offer["GPU"] = WHOLE
    elif "GPU" in bundle:
        offer[GPU_MEMORY] = amounts.get(GPU_MEMORY, 0)
    return all(
        units <= offer.get(resource, 0) or (resource == "CPU" and default_cpu and "CPU" not in bundle)
        for resource, units in amounts.items()
    )


def _refuse(name: str, amounts: Mapping[str, int], needs: Needs, because: str) -> None:
    default = " Its CPU is the default; num_cpus changes that." if needs.default_cpu else ""
    raise ValueError(
        f"{name} asks for {_show(amounts)}, but {because}, so it could never start.{default} "
        f"Ask for less, or create the group with a larger bundle."
    )


def _show(amounts: Mapping[str, int]) -> str:
    shown = (
        f"{OPTION}: {quantity(name, units)}" if name == GPU_MEMORY else f"{name}: {from_units(units):.12g}"
        for name, units in as_asked(amounts).items()
    )
    return "{" + ", ".join(shown) + "}"
