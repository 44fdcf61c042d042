"""Remote functions and actors on an exact ledger of CPUs and GPU shares."""

from aliquot._version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from aliquot import actor, exceptions, remote_function, runtime_context, runtime_env, util
    from aliquot._api.calls.decorator import remote
    from aliquot._api.calls.dynamic import DynamicObjectRefGenerator
    from aliquot._api.cluster import available_resources, cluster_resources, nodes
    from aliquot._api.lifecycle import init, is_initialized, shutdown
    from aliquot._api.logging_config import LoggingConfig
    from aliquot._api.objects import cancel, get, put, wait
    from aliquot._api.observing import explain, timeline
    from aliquot._client.shell.generator import ObjectRefGenerator
    from aliquot._core import ObjectRef
    from aliquot._ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID, WorkerID
    from aliquot.actor import get_actor, kill, method
    from aliquot.runtime_context import get_gpu_ids, get_resource_ids, get_runtime_context

__all__ = [
    "ActorID",
    "DynamicObjectRefGenerator",
    "JobID",
    "LoggingConfig",
    "NodeID",
    "ObjectRef",
    "ObjectRefGenerator",
    "PlacementGroupID",
    "TaskID",
    "WorkerID",
    "actor",
    "available_resources",
    "cancel",
    "cluster_resources",
    "exceptions",
    "explain",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_resource_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "method",
    "nodes",
    "put",
    "remote",
    "remote_function",
    "runtime_context",
    "runtime_env",
    "shutdown",
    "timeline",
    "util",
    "wait",
]

# Names load on first use, because the agent imports this package too and has no use for them.
_HOMES = {
    "_api.cluster": ("available_resources", "cluster_resources", "nodes"),
    "_api.calls.decorator": ("remote",),
    "_api.calls.dynamic": ("DynamicObjectRefGenerator",),
    "_api.lifecycle": ("init", "is_initialized", "shutdown"),
    "_api.logging_config": ("LoggingConfig",),
    "_api.objects": ("cancel", "get", "put", "wait"),
    "_api.observing": ("explain", "timeline"),
    "_client.shell.generator": ("ObjectRefGenerator",),
    "_core": ("ObjectRef",),
    "_ids": ("ActorID", "JobID", "NodeID", "PlacementGroupID", "TaskID", "WorkerID"),
    "actor": ("get_actor", "kill", "method"),
    "runtime_context": ("get_gpu_ids", "get_resource_ids", "get_runtime_context"),
}
_SUBMODULES = ("autoscaler", "cluster_utils", "dag", "experimental", "job_config", "job_submission", "tune")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "remote":  # These give the classes that it returns their public names.
            import_module(f"{__name__}.actor")
            import_module(f"{__name__}.remote_function")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        if name in __all__ or name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__all__, *_SUBMODULES, "__version__"})
