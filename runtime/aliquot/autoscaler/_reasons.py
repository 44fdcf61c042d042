"""The plan in sentences, for `aliquot status` and the autoscaler's log."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from aliquot._core import GPU_MEMORY
from aliquot._wording import as_floats
from aliquot.autoscaler._planner import Plan, types_that_hold
from aliquot.autoscaler._state import Demand, Group, Instance, NodeType, Request

_MOST_LISTED = 5


def describe_launch(plan: Plan, demand: Demand) -> Iterator[str]:
    counts = {
        "waiting request(s)": sum(count for _, count in demand.waiting),
        "waiting group(s)": len(demand.groups),
        "requested bundle(s)": sum(count for _, count in demand.floor + demand.on_top),
    }
    causes = " and ".join(f"{count} {what}" for what, count in counts.items() if count)
    if plan.launch:
        nodes = ", ".join(f"{count} x {name}" for name, count in plan.launch.items())
        yield f"Launching {nodes}, at a cost of {plan.cost:g}, for {causes or 'min_workers'}."


def describe_starting(instances: Sequence[Instance]) -> Iterator[str]:
    counts = Counter((instance.type, instance.detail) for instance in instances)
    for (name, detail), count in counts.most_common(_MOST_LISTED):
        yield f"Waiting for {count} x {name} to join" + (f": {detail}" if detail else ".")


def describe_unmet(plan: Plan, node_types: Collection[NodeType], paused: Collection[str]) -> Iterator[str]:
    for work, count in plan.unmet.most_common(_MOST_LISTED):
        names = types_that_hold(work, node_types)
        if not names:
            fix = "Add one to the config, or ask for less."
            if _is_in_bytes(work) and any(kind.whole("GPU") and not kind.gpu_memory for kind in node_types):
                fix = "Give the node types that have GPUs their gpu_memory."
            yield f"No node type can hold {work} ({count} waiting). {fix}"
        else:
            limits = (
                f"{name} is {'paused' if name in paused else 'limited by max_workers'}" for name in names
            )
            yield f"No room can be added for {work} ({count} waiting): {', '.join(limits)}."
    if len(plan.unmet) > _MOST_LISTED:
        yield f"No room can be added for {len(plan.unmet) - _MOST_LISTED} more kinds of request."


def describe_types(node_types: Collection[NodeType]) -> list[dict[str, Any]]:
    """For programs that size themselves by what the cluster could become."""
    return [
        {"name": kind.name, "resources": as_floats(kind.resources)}
        | {"min": kind.min_workers, "max": kind.max_workers}
        for kind in node_types
    ]


def _is_in_bytes(work: Request | Group) -> bool:
    requests = work.bundles if isinstance(work, Group) else [work]
    return any(name == GPU_MEMORY for request in requests for name, _ in request.amounts)
