"""Where the calling code runs, and what it was granted."""

from __future__ import annotations

from typing import Any

from aliquot._api.calls import handles
from aliquot._client import current
from aliquot._core import from_units
from aliquot._wire import queries
from aliquot._wire.specs import Grant
from aliquot.runtime_env import RuntimeEnv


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


class RuntimeContext:
    """What `get_runtime_context` returns. Ids are hexadecimal strings."""

    def get_node_id(self) -> str:
        return current.client().identity.node

    def get_node_labels(self) -> dict[str, str]:
        client = current.client()
        return next(
            (node["labels"] for node in client.ask(queries.Nodes()) if node["id"] == client.identity.node), {}
        )

    def get_job_id(self) -> str:
        return f"{current.client().identity.job:08x}"

    def get_worker_id(self) -> str:
        return f"{current.client().identity.client:016x}"

    def get_task_id(self) -> str | None:
        """None outside a call."""
        call = _running()
        return None if call is None else f"{call.id:016x}"

    def get_task_name(self) -> str | None:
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
        """None outside an actor."""
        actor = _actor()
        return None if actor is None else f"{actor.id:016x}"

    def get_actor_name(self) -> str | None:
        actor = _actor()
        return None if actor is None else actor.name

    def get_placement_group_id(self) -> str | None:
        return f"{_grant().group:016x}" if _grant().group else None

    def get_assigned_resources(self) -> dict[str, float]:
        return {name: from_units(units) for name, units in _grant().amounts.items() if units}

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": [str(id) for id in get_gpu_ids()]}

    def get_gpu_positions(self) -> list[int]:
        """Where this worker's own GPUs stand among those that it sees: what `torch.cuda.set_device` takes."""
        visible = current.client().identity.visible_gpus
        return [visible.index(position) for position, _ in _grant().gpus]

    @property
    def namespace(self) -> str:
        return current.client().identity.namespace

    @property
    def gcs_address(self) -> str:
        """What a child process passes to `init` to join this runtime."""
        return current.client().address

    @property
    def runtime_env(self) -> RuntimeEnv:
        env = RuntimeEnv()
        dict.update(env, {key: _unfrozen(value) for key, value in current.client().runtime_env.items()})
        return env

    @property
    def current_actor(self) -> handles.ActorHandle[Any]:
        actor = _actor()
        if actor is None:
            raise RuntimeError("current_actor is only available inside an actor.")
        return handles.restore_handle(current.client().references.adopt(actor.id), actor.interface)

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return current.worker is not None and current.worker.restarts > 0

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return bool(current.require().captured_group)


def get_runtime_context() -> RuntimeContext:
    """Describes the driver, task or actor that calls it."""
    return RuntimeContext()


def _grant() -> Grant:
    return Grant({}, (), 0, ()) if current.worker is None else current.worker.grant


def _running() -> Any:
    return None if current.worker is None else current.worker.running()


def _actor() -> Any:
    return None if current.worker is None else current.worker.actor


def _unfrozen(value: Any) -> Any:
    """A copy that the program may change, with lists where the wire made tuples."""
    return list(value) if isinstance(value, tuple) else dict(value) if isinstance(value, dict) else value
