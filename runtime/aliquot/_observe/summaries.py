"""Counts of tasks, actors and objects, in the form of Ray's summaries."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from aliquot._observe.listings import LISTINGS, Row
from aliquot._observe.observer import Observer


def summarize(observer: Observer, kind: str) -> Row:
    return {"cluster": SUMMARIES[kind](LISTINGS[kind].read(observer))}


def _tasks(rows: Sequence[Row]) -> Row:
    types = Counter(row["type"] for row in rows)
    return {
        "summary": {
            name: {"func_or_class_name": name, "type": calls[0]["type"], "state_counts": _state_counts(calls)}
            for name, calls in _grouped(rows, "name").items()
        },
        "total_tasks": types["NORMAL_TASK"],
        "total_actor_tasks": types["ACTOR_TASK"],
        "total_actor_scheduled": types["ACTOR_CREATION_TASK"],
        "summary_by": "func_name",
    }


def _actors(rows: Sequence[Row]) -> Row:
    return {
        "summary": {
            name: {"class_name": name, "state_counts": _state_counts(actors)}
            for name, actors in _grouped(rows, "class_name").items()
        },
        "total_actors": len(rows),
        "summary_by": "class",
    }


def _objects(rows: Sequence[Row]) -> Row:
    """Ray groups objects by the line that made them, if asked to record it. aliquot groups them by state."""
    return {
        "summary": {state: _totals(objects) for state, objects in _grouped(rows, "state").items()},
        **_totals(rows),
        "callsite_enabled": False,
        "summary_by": "state",
    }


def _totals(objects: Sequence[Row]) -> Row:
    return {
        "total_objects": len(objects),
        "total_size_mb": sum(row["object_size"] or 0 for row in objects) / 2**20,
        "total_num_nodes": len({node for row in objects for node in row["node_ids"]}),
    }


def _grouped(rows: Sequence[Row], field: str) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[field]].append(row)
    return groups


def _state_counts(rows: Sequence[Row]) -> dict[str, int]:
    return dict(Counter(row["state"] for row in rows))


SUMMARIES: dict[str, Callable[[Sequence[Row]], Row]] = {
    "tasks": _tasks,
    "actors": _actors,
    "objects": _objects,
}
