"""The cluster config: where the head is, which engine gives machines, and what they are like."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aliquot._core import GPU_MEMORY
from aliquot._gpu_memory import OPTION, read_size, to_bytes
from aliquot._labels import validate_labels
from aliquot._spelling import hint
from aliquot.autoscaler._document import Entry, read_yaml
from aliquot.autoscaler._providers import PROVIDERS, Provider, provider_class
from aliquot.autoscaler._state import INSTANCE_LABEL, TYPE_LABEL, NodeType, units_of

_VERSION = 1
_KEYS = ("version", "address", "provider", "node_types", "idle_timeout_s", "start_timeout_s")
_TYPE_KEYS = ("resources", "gpu_memory", "cost", "min_workers", "max_workers", "labels")
_MISTAKEN = {"cpu": "CPU", "gpu": "GPU", "mem": "memory", "memory": "memory", "nvidia.com/gpu": "GPU"}
_BYTES = ("memory", "object_store_memory")
_MAX_GPUS = 1024


@dataclass(frozen=True)
class Config:
    address: str
    provider: type[Provider]
    provider_options: Mapping[str, Any]
    node_types: list[NodeType]
    idle_timeout_s: float
    start_timeout_s: float


def load_config(path: Path) -> Config:
    root = read_yaml(path)
    version = root.get("version", _VERSION)
    if version.count() != _VERSION:
        version.fail(f"this aliquot reads version {_VERSION}, not {version.value}. Upgrade aliquot.")
    root.allow_only(_KEYS)
    provider = _provider(root.get("provider").get("type"))
    types = root.get("node_types")
    if not types.entries():
        types.fail("name at least one node type.")
    return Config(
        address=_address(root.get("address")),
        provider=provider,
        provider_options=provider.read_options(root.get("provider")),
        node_types=[_launchable_type(name, entry, provider) for name, entry in types.entries().items()],
        idle_timeout_s=root.get("idle_timeout_s", 60).positive(),
        start_timeout_s=root.get("start_timeout_s", provider.start_timeout_s).positive(),
    )


def node_types_from(node_types: object) -> list[NodeType]:
    entries = Entry(node_types, ("node_types",)).entries()
    return [_node_type(name, entry) for name, entry in entries.items()]


def _provider(entry: Entry) -> type[Provider]:
    if entry.text() not in PROVIDERS:
        entry.fail(f"there is no provider {entry.value!r}. {hint(entry.value, PROVIDERS)}")
    return provider_class(entry.value)


def _address(entry: Entry) -> str:
    found = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", str(entry.value))
    if not found or not 0 < int(found[2]) < 65536:
        given = "" if entry.value is None else f", not {entry.value!r}"
        entry.fail(f"give the head's HOST:PORT as the new nodes will reach it{given}.")
    return entry.value


def _launchable_type(name: str, entry: Entry, provider: type[Provider]) -> NodeType:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?", name):
        entry.fail("it names pods and jobs, so use at most 32 lower-case letters, digits and inner '-'.")
    node_type = _node_type(name, entry, provider.node_type_keys)
    entry.get("max_workers").count()  # Machines cost money, so the limit has no default.
    cpus = entry.get("resources").get("CPU")
    cpus.positive()
    cpus.count()
    return replace(node_type, options=provider.read_node_type(entry))


def _node_type(name: str, entry: Entry, more_keys: tuple[str, ...] = ()) -> NodeType:
    entry.allow_only(_TYPE_KEYS + more_keys)
    least, most = entry.get("min_workers", 0), entry.get("max_workers")
    if most.value is not None and least.count() > most.count():
        least.fail(f"{least.value} is more than max_workers, which is {most.value}.")
    return NodeType(
        name=name,
        resources=_resources(entry.get("resources")),
        cost=entry.get("cost", 1.0).positive(),
        min_workers=least.count(),
        max_workers=None if most.value is None else most.count(),
        labels=_labels(entry.get("labels", {})),
        gpu_memory=_gpu_memory(entry),
    )


def _gpu_memory(node_type: Entry) -> int:
    entry = node_type.get(OPTION, 0)
    size = entry.unquoted().checked(lambda value: to_bytes(value, OPTION))
    if size and not node_type.get("resources").get("GPU", 0).count():
        entry.fail("this is the size of each GPU, and the resources have none. Add GPU to them.")
    return size


def _resources(entry: Entry) -> dict[str, int]:
    units: dict[str, int] = {}
    for name, amount in entry.entries().items():
        meant = _MISTAKEN.get(name.lower().removeprefix("num_").removesuffix("s"), name)
        if meant != name:
            amount.fail(f"this would be a custom resource. Did you mean {meant!r}?")
        if name == GPU_MEMORY or (name == OPTION and isinstance(amount.unquoted().value, str)):
            amount.fail(f"the size of each GPU is no resource. Put {OPTION} beside resources, not in it.")
        if name == "GPU" and amount.count() > _MAX_GPUS:
            amount.fail(f"a node has at most {_MAX_GPUS} GPUs, not {amount.value}.")
        units |= _units(name, _in_bytes(amount.unquoted()) if name in _BYTES else amount.unquoted())
    if not units:
        entry.fail("give what one node has, such as {CPU: 16, GPU: 1}.")
    return units


def _units(name: str, amount: Entry) -> dict[str, int]:
    return amount.checked(lambda value: units_of({name: value}, "resources"))


def _in_bytes(entry: Entry) -> Entry:
    if not isinstance(entry.value, str):
        return entry
    count = read_size(entry.value)
    if count is None:
        entry.fail(f"expected bytes or a size such as 64GiB, not {entry.value!r}.")
    return replace(entry, value=count)


def _labels(entry: Entry) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, value in entry.entries().items():
        if key in (TYPE_LABEL, INSTANCE_LABEL):
            value.fail("the autoscaler sets this label itself. Remove it.")
        labels |= replace(value, value={key: value.text()}).checked(validate_labels)
    return labels
