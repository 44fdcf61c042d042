"""Checks of what starts a node: the keywords of `init` and `Cluster.add_node`, and the flags of `start`."""

import os
from collections.abc import Mapping
from typing import Any

from aliquot._api.options.checks import check_task_options
from aliquot._core import WHOLE, from_units, to_units
from aliquot._gpu_memory import device_sizes
from aliquot._labels import validate_labels
from aliquot._spelling import hint

SMALLEST_STORE = 1 << 20

# Ray's keywords of `init` that cannot change a result here, and why.
_WITHOUT_EFFECT = {
    "configure_logging": "aliquot leaves the logging module's configuration to the program",
    "logging_level": "it concerns Ray's own logger",
    "logging_format": "it concerns Ray's own logger",
    "_redis_username": "there is no Redis",
    "_redis_password": "there is no Redis",
    "_plasma_directory": "the object store is anonymous memory, not files",
    "_driver_object_store_memory": "the driver has no quota of its own",
    "_enable_object_reconstruction": "an object outlives the worker that made it",
    "_skip_env_hook": "there is no such hook",
}
_USE_A_CGROUP = "Start the program in a cgroup: aliquot keeps within its limits."
# Those that would, and what to do instead. An empty or false value asks for nothing, and passes.
REFUSED = {
    "local_mode": "To debug a function in this process, call it without .remote().",
    "enable_resource_isolation": _USE_A_CGROUP,
    "cgroup_path": _USE_A_CGROUP,
    "system_reserved_cpu": "Offer fewer CPUs.",
    "system_reserved_memory": "Offer less memory.",
    "proxy_server_url": "The dashboard's links are relative, so a proxy needs no setting.",
    "storage": "Write to your storage from your own code.",
    "allow_multiple": "A process joins one runtime at a time.",
    "_system_config": "For spilling, give the object spilling directory.",
    "_tracing_startup_hook": "Set up tracing in runtime_env's worker_process_setup_hook.",
}
_OWN = (
    *("address", "num_cpus", "num_gpus", "resources", "labels", "object_store_memory", "_memory"),
    *("_temp_dir", "object_spilling_directory", "ignore_reinit_error", "include_dashboard"),
    *("dashboard_host", "dashboard_port", "_metrics_export_port", "_node_ip_address", "_node_name"),
    *("log_to_driver", "namespace", "runtime_env", "job_config", "logging_config", "preload", "within"),
    "gpu_memory",
)


def check_init_options(extra: Mapping[str, Any]) -> None:
    """Refuse those of `init`'s other keywords that would have changed something."""
    for name, value in extra.items():
        if name in REFUSED:
            if value:
                raise ValueError(f"aliquot does not support {name}={value!r}. {REFUSED[name]}")
        elif name not in _WITHOUT_EFFECT:
            raise TypeError(f"{name!r} is not an option of init. {hint(name, _OWN)}")


def node_options(
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    memory: float | None = None,
    object_store_memory: float | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_spilling_directory: str | None = None,
    node_name: str | None = None,
    gpu_memory: object = None,
) -> dict[str, Any]:
    """Check what a node is to offer, and return what was given as `NodeOptions` takes it."""
    if not isinstance(node_name, str | None):
        raise TypeError(f"A node's name must be a string, not {node_name!r}.")
    node = {
        "num_cpus": None if num_cpus is None else from_units(to_units(num_cpus, "num_cpus")),
        "num_gpus": _whole(num_gpus, "num_gpus", 0),
        "memory": _whole(memory, "memory", 0),
        "object_store_memory": _whole(object_store_memory, "object_store_memory", SMALLEST_STORE),
        "resources": _custom_resources(resources) or None,
        "labels": validate_labels(labels or {}) or None,
        "spill_directory": _folder(object_spilling_directory),
        "name": node_name,
        "gpu_memory": None if gpu_memory is None else device_sizes(gpu_memory, "gpu_memory"),
    }
    return {name: value for name, value in node.items() if value is not None}


def web_options(
    include_dashboard: bool | None = None,
    dashboard_host: str | None = None,
    dashboard_port: int | None = None,
    metrics_export_port: int | None = None,
) -> dict[str, Any]:
    """Check a node's HTTP ports, and return them as `WebOptions` takes them: nothing, if it has none."""
    for name, port in {"dashboard_port": dashboard_port, "metrics_export_port": metrics_export_port}.items():
        if port is not None and not (type(port) is int and 0 <= port < 65536):
            raise ValueError(f"{name} is {port!r}, but a port is a whole number to 65535, or 0 for any.")
    if include_dashboard is None:
        include_dashboard = dashboard_port is not None or dashboard_host not in (
            None,
            "127.0.0.1",
            "localhost",
        )
    web: dict[str, Any] = {} if metrics_export_port is None else {"metrics_port": metrics_export_port}
    if include_dashboard:
        web |= {
            "dashboard": True,
            "dashboard_host": dashboard_host or "127.0.0.1",
            "dashboard_port": dashboard_port,
        }
    return web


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
