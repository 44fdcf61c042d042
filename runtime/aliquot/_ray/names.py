"""The table of what programs take from `ray` that is no part of aliquot's own API.

`hooks/table.py` adds what only Ray's own libraries take.
"""

from collections.abc import Mapping
from typing import Any

from aliquot._ray.hooks.table import BORROWED, HOOKS
from aliquot._ray.sources import Source, absent, from_module, value_of

# Ray's modules that are one of ours, or a library's, under another name.
MOVED = {
    "ray.cloudpickle": "cloudpickle",
    "ray.cloudpickle.cloudpickle": "cloudpickle",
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
_LOG_ONCE = from_module(
    "aliquot._ray.log_once", "disable_log_once_globally", "enable_periodic_logging", "log_once"
)
_MODES = from_module("aliquot._ray.worker", "SCRIPT_MODE", "WORKER_MODE")
_STATE = from_module(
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
    **from_module("aliquot._ray.worker", "get_dashboard_url", "global_worker", "logger"),
    **from_module("aliquot._ray.log_monitor", "print_to_stdstream", "print_worker_logs"),
    **absent("ray._private.worker", "RemoteFunctionNoArgs"),  # It serves only in annotations.
}

# Each module's names. Where the module is one of ours, these are added to its own.
_FOR_PROGRAMS: Mapping[str, Mapping[str, Any]] = {
    "ray": {
        **_MODES,
        **from_module("aliquot._ray.worker", "logger"),
        "ObjectID": Source("aliquot:ObjectRef"),
    },
    "ray._private.async_compat": from_module("aliquot._ray.classes", "has_async_methods", "is_async_func"),
    "ray._private.log_monitor": {
        **from_module("aliquot._ray.log_monitor", "LogMonitor"),
        "is_proc_alive": Source("psutil:pid_exists"),
        # These describe Ray's log files. Subclasses of LogMonitor import them, for a method that never runs.
        "RAY_RUNTIME_ENV_LOG_TO_DRIVER_ENABLED": False,
        **absent(
            "ray._private.log_monitor", "LogFileInfo", "RUNTIME_ENV_SETUP_PATTERN", "WORKER_LOG_PATTERN"
        ),
    },
    "ray._private.profiling": from_module("aliquot._ray.timing", "profile"),
    "ray._private.ray_constants": _CONSTANTS,
    "ray._private.runtime_env.constants": {"RAY_JOB_CONFIG_JSON_ENV_VAR": "RAY_JOB_CONFIG_JSON_ENV_VAR"},
    "ray._private.runtime_env.nsight": {
        "NSIGHT_DEFAULT_CONFIG": Source("aliquot._runtime_env:NSIGHT_DEFAULT")
    },
    "ray._private.runtime_env.packaging": {},
    "ray._private.services": from_module("aliquot.util", "get_node_ip_address"),
    "ray._private.state": _STATE,
    "ray._private.worker": _WORKER,
    "ray._raylet": from_module(
        "aliquot",
        *("ActorID", "JobID", "NodeID", "PlacementGroupID", "TaskID", "WorkerID"),
        *("ObjectRef", "ObjectRefGenerator"),
    ),
    "ray.experimental": absent(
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
        **from_module("aliquot._ray.state", "get_actor"),
        **from_module(
            "aliquot.util.state", "list_actors", "list_nodes", "list_placement_groups", "list_tasks"
        ),
    },
    "ray.ray_constants": _CONSTANTS,
    "ray.scripts.scripts": {
        **from_module("aliquot._ray.state", "memory_summary"),
        **dict.fromkeys(["cli", "main"], Source("aliquot.cli.ray:main")),
    },
    "ray.serve": from_module("aliquot._ray.serve", "get_replica_context"),
    "ray.serve.exceptions": from_module("aliquot._ray.serve", "RayServeException"),
    "ray.state": _STATE,
    "ray.types": from_module("aliquot", "ObjectRef"),
    "ray.util": _LOG_ONCE,
    "ray.util.annotations": dict.fromkeys(
        ["Deprecated", "DeveloperAPI", "PublicAPI"], Source("aliquot._ray.classes:unchanged")
    ),
    "ray.util.debug": {**_LOG_ONCE, **from_module("aliquot._ray.log_once", "reset_log_once")},
    "ray.util.serialization": from_module("aliquot.util", "deregister_serializer", "register_serializer"),
    "ray.util.timer": {"_Timer": Source("aliquot._ray.timing:Timer")},
    "ray.worker": _WORKER,
}
MODULES = {
    module: {**_FOR_PROGRAMS.get(module, {}), **HOOKS.get(module, {})} for module in (*_FOR_PROGRAMS, *HOOKS)
}
PACKAGES = {
    module.rsplit(".", levels)[0]
    for module in (*MODULES, *MOVED, *BORROWED)
    for levels in range(1, module.count(".") + 1)
}


def has_module(module: str) -> bool:
    """Whether the tables have this module, or one inside it."""
    return module in MODULES or module in MOVED or module in PACKAGES


def load(module: str, name: str) -> Any:
    return value_of(MODULES[module][name])
