"""Where the calling code runs, and what it was granted."""

from __future__ import annotations

import json
import os
import warnings
from typing import Any

from aliquot._api.calls import handles
from aliquot._client import current
from aliquot._core import from_units
from aliquot._ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID
from aliquot._runtime_env import as_shown
from aliquot._wire import queries
from aliquot._wire.specs import Grant
from aliquot.runtime_env import RuntimeEnv

_OTHER_ACCELERATORS = ("FURIOSA", "HPU", "MBLT", "MLU", "NPU", "RBLN", "TPU", "TTNPU", "neuron_cores")


def get_gpu_ids() -> list[int] | list[str]:
    """The ids of this worker's GPUs: strings if the node had a list of visible devices, else integers."""
    ids = current.client().identity.device_ids
    return [ids[position] for position, _ in _grant().gpus]


def get_resource_ids() -> dict[str, list[tuple[Any, float]]]:
    """What this worker holds: (id, amount) pairs for each resource, under its group's names if in one."""
    grant = _grant()
    held: dict[str, list[tuple[Any, float]]] = {
        name: [(0, from_units(units))] for name, units in grant.amounts.items() if units
    }
    if grant.gpus:
        ids = [int(id) if str(id).isdigit() else id for id in get_gpu_ids()]
        held["GPU"] = [(id, from_units(share)) for id, (_, share) in zip(ids, grant.gpus, strict=True)]
    if not grant.group:
        return held
    # An actor that spans bundles has no one index, so like wildcard work it shows only the first name.
    infixes = ["", f"{grant.bundles[0]}_"] if len(grant.bundles) == 1 else [""]
    return {f"{name}_group_{infix}{grant.group:016x}": list(held[name]) for name in held for infix in infixes}


def _older_name(method: str, kind: Any, absent: object = None) -> property:
    def read(context: RuntimeContext) -> Any:
        warnings.warn(f"Use {method}() instead.", DeprecationWarning, stacklevel=2)
        id = getattr(context, method)()
        return absent if id is None else kind.from_hex(id)

    return property(read, doc=f"Deprecated. Use `{method}`.")


class RuntimeContext:
    """What `get_runtime_context` returns. Ids are hexadecimal strings."""

    def get_node_id(self) -> str:
        """The id of this process's node, as `nodes()` gives it."""
        return current.client().identity.node

    def get_node_labels(self) -> dict[str, str]:
        """The labels of this process's node."""
        client = current.client()
        return next(
            (node["labels"] for node in client.ask(queries.Nodes()) if node["id"] == client.identity.node), {}
        )

    def get_session_name(self) -> str:
        """A name for this run of the cluster. It is the same in every process, and new with each new head."""
        nodes = current.client().ask(queries.NodeRows())
        return next(f"session_{node['node_id'][:16]}" for node in nodes if node["is_head_node"])

    def get_temp_dir(self) -> str:
        """The folder for temporary files on this node. The runtime has none of its own."""
        return os.environ.get("TMPDIR") or "/tmp"

    def get_job_id(self) -> str:
        """The id of the job: the driver, and all the work that it started."""
        return f"{current.client().identity.job:08x}"

    def get_worker_id(self) -> str:
        """The id of this process."""
        return f"{current.client().identity.client:016x}"

    def get_task_id(self) -> str | None:
        """The id of the running call, or None outside one."""
        call = _running()
        return None if call is None else f"{call.id:016x}"

    def get_task_name(self) -> str | None:
        """The running call's `name` option, or else its function's name. None outside a call."""
        call = _running()
        return None if call is None else call.target.spec.name

    def get_task_function_name(self) -> str | None:
        """The running function or method with its module, whatever its `name`. None outside a call."""
        call = _running()
        return None if call is None else current.worker.function_name(call.target)

    def is_canceled(self) -> bool:
        """Whether `cancel` was called on the running call: how a sync method can stop early."""
        call = _running()
        return call is not None and call.cancelled

    def get_actor_id(self) -> str | None:
        """The id of the actor that runs this code, or None outside one."""
        actor = _actor()
        return None if actor is None else f"{actor.id:016x}"

    def get_actor_name(self) -> str | None:
        """The actor's `name` option, or "" if it has none. None outside an actor."""
        actor = _actor()
        return None if actor is None else actor.name

    def get_placement_group_id(self) -> str | None:
        """The id of the group that this work runs in, or None."""
        return f"{_grant().group:016x}" if _grant().group else None

    def get_assigned_resources(self) -> dict[str, float]:
        """The amounts that this task or actor holds."""
        return {name: from_units(units) for name, units in _grant().amounts.items() if units}

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        """The ids of the devices that this worker holds, by kind. Only GPUs are granted by device."""
        return {"GPU": [str(id) for id in get_gpu_ids()], **{kind: [] for kind in _OTHER_ACCELERATORS}}

    def get_runtime_env_string(self) -> str:
        """`runtime_env`, as JSON."""
        return json.dumps(self.runtime_env, default=repr)

    def get_gpu_memory_budget(self) -> int | None:
        """The bytes that this worker and its child processes may use on each GPU that it holds.

        That is its `gpu_memory`, or else its share of the GPU's size; on GPUs that differ, the least.
        None if it holds no GPU, or only logical ones that were given no size.
        """
        return current.client().identity.gpu_budget or None

    def get_gpu_positions(self) -> list[int]:
        """Where this worker's own GPUs stand among those that it sees: what `torch.cuda.set_device` takes."""
        visible = current.client().identity.visible_gpus
        return [visible.index(position) for position, _ in _grant().gpus]

    @property
    def namespace(self) -> str:
        """Where the names of this job's actors and placement groups are looked up."""
        return current.client().identity.namespace

    @property
    def gcs_address(self) -> str:
        """What a child process passes to `init` to join this runtime."""
        return current.client().address

    @property
    def runtime_env(self) -> RuntimeEnv:
        """This process's runtime environment, with all that it inherited."""
        env = RuntimeEnv()
        dict.update(env, as_shown(current.client().runtime_env))
        return env

    @property
    def current_actor(self) -> handles.ActorHandle[Any]:
        """A handle to the actor that runs this code. Raises RuntimeError outside an actor."""
        actor = _actor()
        if actor is None:
            raise RuntimeError("current_actor is only available inside an actor.")
        return handles.restore_handle(current.client().references.adopt(actor.id), actor.interface)

    @property
    def was_current_actor_reconstructed(self) -> bool:
        """Whether this actor has been restarted."""
        return current.worker is not None and current.worker.restarts > 0

    @property
    def preemption_deadline(self) -> float | None:
        """If this work has been preempted, the `time.time()` at which its process is killed. Else None."""
        return None if current.worker is None else current.worker.preemption_deadline

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        """Whether the work that this work starts joins its placement group."""
        return bool(current.require().captured_group)

    # The older names, which give ids as objects.

    def get(self) -> dict[str, Any]:
        """Deprecated. The namespace, and the job's, node's, task's and actor's ids where there are any."""
        warnings.warn("Use get_job_id() and its like instead of get().", DeprecationWarning, stacklevel=2)
        kinds = {"job_id": JobID, "node_id": NodeID, "task_id": TaskID, "actor_id": ActorID}
        ids = {name: getattr(self, f"get_{name}")() for name in kinds}
        return {"namespace": self.namespace} | {
            name: kinds[name].from_hex(id) for name, id in ids.items() if id
        }

    def get_resource_ids(self) -> dict[str, list[str]]:
        """Deprecated. Use `get_accelerator_ids`."""
        warnings.warn("Use get_accelerator_ids() instead.", DeprecationWarning, stacklevel=2)
        return self.get_accelerator_ids()

    job_id = _older_name("get_job_id", JobID)
    node_id = _older_name("get_node_id", NodeID)
    task_id = _older_name("get_task_id", TaskID)
    actor_id = _older_name("get_actor_id", ActorID)
    current_placement_group_id = _older_name(
        "get_placement_group_id", PlacementGroupID, PlacementGroupID.nil()
    )


def get_runtime_context() -> RuntimeContext:
    """Describes the driver, task or actor that calls it."""
    return RuntimeContext()


def _grant() -> Grant:
    return Grant({}, (), 0, ()) if current.worker is None else current.worker.grant


def _running() -> Any:
    return None if current.worker is None else current.worker.running()


def _actor() -> Any:
    return None if current.worker is None else current.worker.actor
