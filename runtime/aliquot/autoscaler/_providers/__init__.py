"""Engines that start and end agents. Each is known by the `type` in a config's `provider` section."""

import hashlib
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import Any, ClassVar

from aliquot._core import from_units
from aliquot._runtime_env import DEVICE_VARIABLES
from aliquot.autoscaler._document import Entry
from aliquot.autoscaler._state import INSTANCE_LABEL, Instance, NodeType

PROVIDERS = ("kubernetes", "local", "ray", "slurm")
THIS_ALIQUOT = [sys.executable, "-m", "aliquot"]

_FLAGS = {
    "CPU": "--num-cpus",
    "GPU": "--num-gpus",
    "memory": "--memory",
    "object_store_memory": "--object-store-memory",
}


class ProviderError(Exception):
    """The engine refused, or did not answer. The message is for the user."""


class Provider(ABC):
    """The engine keeps the list of instances, so a new autoscaler takes over where an old one stopped."""

    start_timeout_s: ClassVar[float] = 600
    outlives_autoscaler: ClassVar[bool] = True
    node_type_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        self.address = address
        self.options = options
        # Keeps apart the instances of clusters that share an engine.
        self.cluster = "aliquot-" + hashlib.sha256(address.encode()).hexdigest()[:8]

    @classmethod
    @abstractmethod
    def read_options(cls, section: Entry) -> dict[str, Any]:
        """Check the config's `provider` section."""

    @classmethod
    def read_node_type(cls, section: Entry) -> dict[str, Any]:
        """Check a node type's `node_type_keys`."""
        return {}

    @abstractmethod
    def launch(self, instance_id: str, node_type: NodeType) -> None:
        """Ask for an instance. Once this returns, `instances` lists it."""

    @abstractmethod
    def instances(self) -> list[Instance]: ...

    @abstractmethod
    def terminate(self, instance_id: str) -> None:
        """End an instance, or clear away one that has ended. It may be gone already."""

    def agent_arguments(self, instance_id: str, node_type: NodeType) -> list[str]:
        """The arguments of `aliquot` that make a node exactly as the planner pictured it."""
        arguments = ["start", "--block", f"--address={self.address}"]
        for name, flag in _FLAGS.items():
            if name in node_type.resources or name == "GPU":
                arguments.append(f"{flag}={node_type.whole(name)}")
        if node_type.gpu_memory:
            arguments.append(f"--gpu-memory={node_type.gpu_memory}")
        custom = {
            name: from_units(units) for name, units in node_type.resources.items() if name not in _FLAGS
        }
        if custom:
            arguments.append(f"--resources={json.dumps(custom)}")
        labels = {**node_type.node().labels, INSTANCE_LABEL: instance_id}
        return [*arguments, f"--labels={json.dumps(labels)}"]


def provider_class(name: str) -> type[Provider]:
    return getattr(import_module(f"{__name__}.{name}"), f"{name.title()}Provider")


def inheritable(environment: Mapping[str, str]) -> dict[str, str]:
    """Without the variables that describe this process's own share of its machine."""
    return {
        name: value
        for name, value in environment.items()
        if name not in DEVICE_VARIABLES and (not name.startswith("SLURM_") or name.startswith("SLURM_CONF"))
    }
