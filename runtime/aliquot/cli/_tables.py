"""The tables that `list` prints."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from rich.cells import cell_len

from aliquot._wording import printable, size

Row = Mapping[str, Any]


def _pairs(amounts: Mapping[str, float]) -> str:
    shown = {name: value for name, value in amounts.items() if not name.startswith(("node:", "object_store"))}
    return " ".join(
        f"{name}={size(value) if name == 'memory' else f'{value:.12g}'}" for name, value in shown.items()
    )


def _seconds(task: Row) -> str | None:
    start, end = task["start_time_ms"], task["end_time_ms"] or time.time() * 1000
    return start and f"{(end - start) / 1000:.3f}"


def _bundles(group: Row) -> str:
    kinds = Counter(_pairs(bundle["unit_resources"]) for bundle in group["bundles"])
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())


def _node_state(node: Row) -> str:
    is_draining = node["state"] == "ALIVE" and node["state_message"]
    return "ALIVE (draining)" if is_draining else node["state"]


def _node(row: Row) -> str | None:
    return row["node_id"] and row["node_id"][:6]


def _gpus(row: Row) -> str:
    return " ".join(f"{id}:{share:g}" for id, share in row["gpus"].items())


# A heading, and the field or the function that fills the column.
_COLUMNS: dict[str, dict[str, str | Callable[[Row], object]]] = {
    "actors": {
        "ID": "actor_id",
        "CLASS": "class_name",
        "NAME": "name",
        "STATE": "state",
        "NODE": _node,
        "PID": lambda actor: actor["pid"] or None,
        "GPU:SHARE": _gpus,
        "RESTARTS": "num_restarts",
    },
    "tasks": {
        "ID": "task_id",
        "NAME": "name",
        "STATE": "state",
        "NODE": _node,
        "PID": "worker_pid",
        "GPU:SHARE": _gpus,
        "SECONDS": _seconds,
    },
    "groups": {
        "ID": "placement_group_id",
        "NAME": "name",
        "STATE": "state",
        "STRATEGY": "strategy",
        "BUNDLES": _bundles,
    },
    "nodes": {
        "ID": _node,
        "NAME": "node_name",
        "ADDRESS": "node_ip",
        "STATE": _node_state,
        "RESOURCES": lambda node: _pairs(node["resources_total"]),
    },
    "jobs": {
        "SUBMISSION": "submission_id",
        "ID": "job_id",
        "STATUS": "status",
        "COMMAND": "entrypoint",
    },
    "workers": {
        "ID": "worker_id",
        "TYPE": "worker_type",
        "ALIVE": "is_alive",
        "NODE": _node,
        "PID": "pid",
        "JOB": "job_id",
        "ACTOR": "actor_id",
    },
    "objects": {
        "ID": "object_id",
        "STATE": "state",
        "SIZE": lambda row: row["object_size"] and size(row["object_size"]),
        "HOLDERS": "holders",
        "NODES": lambda row: " ".join(id[:6] for id in row["node_ids"]),
    },
}


def table(kind: str, rows: list[dict[str, Any]]) -> str:
    """One line for each row, however wide, so that `grep` finds whole rows."""
    columns = _COLUMNS[kind]
    lines = [list(columns)]
    for row in rows:
        values = (row[how] if isinstance(how, str) else how(row) for how in columns.values())
        lines.append(["-" if value in (None, "") else printable(str(value)) for value in values])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    )
