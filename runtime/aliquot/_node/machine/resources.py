"""What a node offers: what the user said, and for the rest what the machine has."""

import os
import socket
from collections.abc import Mapping
from typing import Any

from aliquot._core import WHOLE, to_units
from aliquot._node.machine import limits
from aliquot._node.machine.devices import Device, Inventory, detect_devices, with_sizes
from aliquot._wire.specs import DeviceSpec, NodeSpec
from aliquot._wire.tuples import NamedTuple

_INSTANCE_LABEL = "aliquot/instance"  # The autoscaler gives it to each node that it starts.


class NodeOptions(NamedTuple):
    num_cpus: float | None = None
    num_gpus: int | None = None
    memory: int | None = None
    object_store_memory: int | None = None
    resources: Mapping[str, Any] = {}
    labels: Mapping[str, str] = {}
    spill_directory: str | None = None
    name: str = ""
    gpu_memory: tuple[int, ...] = ()  # Bytes: one size for every GPU, or one for each.


class Offer(NamedTuple):
    spec: NodeSpec
    inventory: Inventory
    store_bytes: int


def survey(options: NodeOptions, host: str, address: str, head: bool) -> Offer:
    found = detect_devices(options.num_gpus, os.environ, autoscaled=_INSTANCE_LABEL in options.labels)
    inventory = with_sizes(found, options.gpu_memory)
    devices = tuple(map(_spec_of, inventory.devices))
    limit = limits.memory_limit(os.environ)
    store = limits.store_size(options.object_store_memory, limit)
    cpus = limits.cpu_count(os.environ) if options.num_cpus is None else options.num_cpus
    amounts = {
        "CPU": to_units(cpus, "num_cpus"),
        "GPU": len(inventory.devices) * WHOLE,
        "memory": to_units(max(limit - store, 0) if options.memory is None else options.memory, "memory"),
        "object_store_memory": to_units(store, "object_store_memory"),
        f"node:{host}": WHOLE,
        "node:__internal_head__": WHOLE * head,
    }
    id = os.urandom(28).hex()
    labels = {"ray.io/node-id": id}
    if models := [name for device in devices for name in (device.model, device.alias) if name]:
        amounts |= {f"accelerator_type:{name}": WHOLE for name in models}
        labels["ray.io/accelerator-type"] = models[0]
    amounts |= {name: to_units(amount, f"resources[{name!r}]") for name, amount in options.resources.items()}
    spec = NodeSpec(
        id,
        host,
        address,
        socket.gethostname(),
        {name: units for name, units in amounts.items() if units},
        {**labels, **options.labels},
        devices,
        head,
        name=options.name,
    )
    return Offer(spec, inventory, store)


def _spec_of(device: Device) -> DeviceSpec:
    card = device.card
    return DeviceSpec(device.id, card.uuid, card.model, device.size, card.island, card.numa, card.alias)
