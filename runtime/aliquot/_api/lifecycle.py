"""Starting, joining and leaving a runtime."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aliquot._api.options.checks import check_init_options, check_task_options
from aliquot._client import current, session
from aliquot._core import WHOLE, from_units, to_units
from aliquot._labels import validate_labels
from aliquot._wire import queries
from aliquot.util.placement_group import PlacementGroup, get_placement_group, placement_group

SMALLEST_STORE = 1 << 20


class Session(dict[str, str]):
    """What `init` returns: the runtime's `address` and this `node_id`. Leaving a `with` shuts it down."""

    dashboard_url = None

    @property
    def address_info(self) -> dict[str, str]:
        return dict(self)

    def disconnect(self) -> None:
        shutdown()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        shutdown()


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_store_memory: int | None = None,
    object_spilling_directory: str | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    preload: Iterable[str] = (),
    within: PlacementGroup | str | Sequence[Mapping[str, float]] | None = None,
    log_to_driver: bool = True,
    ignore_reinit_error: bool = False,
    include_dashboard: bool | None = None,
    _memory: int | None = None,
    _temp_dir: str | None = None,
    **others: Any,
) -> Session:
    """Start a runtime that ends with this process, or join the one at `address`.

    Args:
        address: "auto" for the runtime on this machine, "local" for a new one, or a head's address.
            By default, ALIQUOT_ADDRESS or RAY_ADDRESS if set, and otherwise a new runtime.
        num_cpus, num_gpus, resources, labels, object_store_memory: What a new runtime offers, where
            that is not what the machine has. GPUs beyond the real ones are logical.
        object_spilling_directory: Where objects go when the store is full.
        namespace: Where the names of actors and placement groups are looked up.
        runtime_env: The environment of every worker of this program.
        preload: Modules to import once, before workers are forked.
        within: Run inside a reservation, and see nothing else: a placement group, the name of one,
            or bundles to reserve for this program.
        log_to_driver: Whether workers' prints appear here.
        ignore_reinit_error: Whether a second `init` is let pass.
    """
    check_init_options(others)
    if include_dashboard:
        warnings.warn(
            "include_dashboard=True starts nothing: run `aliquot dashboard` beside this.", stacklevel=2
        )
    with current.starting:
        if current.context is None:
            spill = object_spilling_directory or _temp_dir
            node = node_options(num_cpus, num_gpus, _memory, object_store_memory, resources, labels, spill)
            _check_namespace(namespace)
            current.begin(
                session.Settings(address, node, namespace, runtime_env, _modules(preload), log_to_driver)
            )
            if within is not None:
                _enter(within)
        elif not ignore_reinit_error:
            raise RuntimeError(
                "init() was already called in this process, perhaps by a first .remote() or put(). "
                "Call shutdown() first, or pass ignore_reinit_error=True."
            )
        identity = current.client().identity
    return Session(address=identity.address, gcs_address=identity.address, node_id=identity.node)


def shutdown() -> None:
    """End this program's tasks, actors and groups, and the runtime if `init` started it."""
    current.end()


def is_initialized() -> bool:
    """Whether this process is connected to a runtime. In a worker, it always is."""
    return current.context is not None


def node_options(
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    memory: float | None = None,
    object_store_memory: float | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_spilling_directory: str | None = None,
) -> dict[str, Any]:
    """Check what a node is to offer, and return what was given as `NodeOptions` takes it."""
    node = {
        "num_cpus": None if num_cpus is None else from_units(to_units(num_cpus, "num_cpus")),
        "num_gpus": _whole(num_gpus, "num_gpus", 0),
        "memory": _whole(memory, "memory", 0),
        "object_store_memory": _whole(object_store_memory, "object_store_memory", SMALLEST_STORE),
        "resources": _custom_resources(resources) or None,
        "labels": validate_labels(labels or {}) or None,
        "spill_directory": _folder(object_spilling_directory),
    }
    return {name: value for name, value in node.items() if value is not None}


def _enter(within: PlacementGroup | str | Sequence[Mapping[str, float]]) -> None:
    try:
        if isinstance(within, str):
            within = get_placement_group(within)
        elif not isinstance(within, PlacementGroup):
            within = placement_group(within)
        if not current.client().ask(queries.Enter(int(within.id))):
            raise ValueError(f"within={within!r} was removed, or is of another runtime. Reserve a new group.")
    except BaseException:
        current.end()
        raise


def _whole(amount: Any, name: str, least: int) -> int | None:
    if amount is None:
        return None
    whole, fraction = divmod(to_units(amount, name), WHOLE)
    if whole < least or (fraction and name == "num_gpus"):
        raise ValueError(f"{name} is {amount!r}, but a node needs a whole number from {least:,} up.")
    return whole


def _custom_resources(resources: Mapping[str, float] | None) -> dict[str, float]:
    checked = check_task_options({"resources": resources}).get("resources", {})
    return {name: from_units(to_units(amount, name)) for name, amount in checked.items()}


def _folder(path: str | None) -> str | None:
    if path is None:
        return None
    path = os.path.abspath(os.fsdecode(path))
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"Objects cannot spill to {path}: {error.strerror}. Choose another folder."
        ) from None
    return path


def _modules(preload: Iterable[str]) -> tuple[str, ...]:
    names = (preload,) if isinstance(preload, str) else tuple(preload or ())
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"preload must be names of modules, such as ['torch'], not {preload!r}.")
    return names


def _check_namespace(namespace: object) -> None:
    if namespace is not None and not (isinstance(namespace, str) and namespace):
        raise ValueError(f"namespace must be a string that is not empty, not {namespace!r}.")
