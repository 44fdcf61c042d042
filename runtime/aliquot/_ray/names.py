"""The one table of what programs take from `ray` that is no part of aliquot's own API.

A `Source` is imported at its first use, so `import ray` loads nothing for a name that is not used.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from aliquot._ray.absent import placeholder


class Source(NamedTuple):
    path: str  # "module:attribute"


def _from(module: str, *names: str) -> dict[str, Source]:
    return {name: Source(f"{module}:{name}") for name in names}


def _absent(module: str, *names: str) -> dict[str, type]:
    return {name: placeholder(f"{module}.{name}") for name in names}


# Ray's modules that are one of ours, or a library's, under another name.
MOVED = {
    "ray.cloudpickle": "cloudpickle",
    "ray.dag.class_node": "aliquot.dag",
    "ray.dag.compiled_dag_node": "aliquot.dag",
    "ray.dag.dag_node": "aliquot.dag",
    "ray.dag.function_node": "aliquot.dag",
    "ray.dag.input_node": "aliquot.dag",
    "ray.dag.output_node": "aliquot.dag",
    "ray.dashboard.modules.job.common": "aliquot.job_submission",
    "ray.dashboard.modules.job.pydantic_models": "aliquot.job_submission",
    "ray.dashboard.modules.job.sdk": "aliquot.job_submission",
    "ray.experimental.compiled_dag_ref": "aliquot.dag",
    "ray.experimental.multiprocessing": "aliquot.util.multiprocessing",
    "ray.experimental.queue": "aliquot.util.queue",
    "ray.util.accelerators.accelerators": "aliquot.util.accelerators",
    "ray.util.collective.collective": "aliquot.util.collective",
    "ray.util.collective.types": "aliquot.util.collective",
    "ray.util.multiprocessing.pool": "aliquot.util.multiprocessing",
    "ray.util.rpdb": "aliquot.util.pdb",
    "ray.util.state.api": "aliquot.util.state",
    "ray.util.state.exception": "aliquot.util.state",
}

_CONSTANTS = {
    "DEFAULT_DASHBOARD_PORT": 8265,
    "DEFAULT_PORT": 6379,
    "REDIS_DEFAULT_PASSWORD": "",
    "REDIS_DEFAULT_USERNAME": "",
}
_LOG_ONCE = _from("aliquot._ray.log_once", "disable_log_once_globally", "enable_periodic_logging", "log_once")
_MODES = _from("aliquot._ray.worker", "SCRIPT_MODE", "WORKER_MODE")
_STATE = _from(
    "aliquot._ray.state",
    "actors",
    "available_resources_per_node",
    "current_node_id",
    "node_ids",
    "state",
    "total_resources_per_node",
)
_WORKER = {
    **_MODES,
    **_from("aliquot._ray.worker", "get_dashboard_url", "global_worker", "logger"),
    **_from("aliquot._ray.log_monitor", "print_to_stdstream", "print_worker_logs"),
    **_absent("ray._private.worker", "RemoteFunctionNoArgs"),  # It serves only in annotations.
}

# Each module's names. Where the module is one of ours, these are added to its own.
MODULES: Mapping[str, Mapping[str, Any]] = {
    "ray": {**_MODES, **_from("aliquot._ray.worker", "logger"), "ObjectID": Source("aliquot:ObjectRef")},
    "ray._private.async_compat": _from("aliquot._ray.classes", "has_async_methods", "is_async_func"),
    "ray._private.log_monitor": {
        **_from("aliquot._ray.log_monitor", "LogMonitor"),
        "is_proc_alive": Source("psutil:pid_exists"),
        # These describe Ray's log files. Subclasses of LogMonitor import them, for a method that never runs.
        "RAY_RUNTIME_ENV_LOG_TO_DRIVER_ENABLED": False,
        **_absent(
            "ray._private.log_monitor", "LogFileInfo", "RUNTIME_ENV_SETUP_PATTERN", "WORKER_LOG_PATTERN"
        ),
    },
    "ray._private.profiling": _from("aliquot._ray.timing", "profile"),
    "ray._private.ray_constants": _CONSTANTS,
    "ray._private.runtime_env.constants": {"RAY_JOB_CONFIG_JSON_ENV_VAR": "RAY_JOB_CONFIG_JSON_ENV_VAR"},
    "ray._private.runtime_env.nsight": {
        "NSIGHT_DEFAULT_CONFIG": Source("aliquot._runtime_env:NSIGHT_DEFAULT")
    },
    "ray._private.runtime_env.packaging": {},
    "ray._private.services": _from("aliquot.util", "get_node_ip_address"),
    "ray._private.state": _STATE,
    "ray._private.worker": _WORKER,
    "ray._raylet": _from(
        "aliquot",
        *("ActorID", "JobID", "NodeID", "PlacementGroupID", "TaskID", "WorkerID"),
        *("ObjectRef", "ObjectRefGenerator"),
    ),
    "ray.experimental": _absent(
        "ray.experimental", "deregister_nixl_memory", "register_nixl_memory", "set_target_for_ref"
    ),
    "ray.experimental.internal_kv": {
        "_internal_kv_del": Source("aliquot.util.kv:delete"),
        "_internal_kv_exists": Source("aliquot.util.kv:exists"),
        "_internal_kv_get": Source("aliquot.util.kv:get"),
        "_internal_kv_initialized": Source("aliquot:is_initialized"),
        "_internal_kv_list": Source("aliquot.util.kv:keys"),
        "_internal_kv_put": Source("aliquot.util.kv:put"),
    },
    "ray.experimental.state.api": {
        **_from("aliquot._ray.state", "get_actor"),
        **_from("aliquot.util.state", "list_actors", "list_nodes", "list_placement_groups", "list_tasks"),
    },
    "ray.ray_constants": _CONSTANTS,
    "ray.scripts.scripts": {
        **_from("aliquot._ray.state", "memory_summary"),
        **dict.fromkeys(["cli", "main"], Source("aliquot.cli.ray:main")),
    },
    "ray.serve": _from("aliquot._ray.serve", "get_replica_context"),
    "ray.serve.exceptions": _from("aliquot._ray.serve", "RayServeException"),
    "ray.state": _STATE,
    "ray.types": _from("aliquot", "ObjectRef"),
    "ray.util": _LOG_ONCE,
    "ray.util.annotations": dict.fromkeys(
        ["Deprecated", "DeveloperAPI", "PublicAPI"], Source("aliquot._ray.classes:unchanged")
    ),
    "ray.util.debug": {**_LOG_ONCE, **_from("aliquot._ray.log_once", "reset_log_once")},
    "ray.util.serialization": _from("aliquot.util", "deregister_serializer", "register_serializer"),
    "ray.util.timer": {"_Timer": Source("aliquot._ray.timing:Timer")},
    "ray.worker": _WORKER,
}


def has_module(module: str) -> bool:
    """Whether the table has this module, or one inside it."""
    return any(f"{name}.".startswith(f"{module}.") for name in (*MODULES, *MOVED))


def load(module: str, name: str) -> Any:
    value = MODULES[module][name]
    return resolve_name(value.path) if isinstance(value, Source) else value
