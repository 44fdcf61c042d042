"""The controller's map of the GPUs, with what each node's agent measures laid over it."""

from __future__ import annotations

from collections import Counter
from typing import Any

from aliquot._observe.observer import Observer
from aliquot._wire import queries

VERSION = 1
Row = dict[str, Any]


def read_status(observer: Observer) -> Row:
    nodes = observer.ask(queries.NodesAndCallers())["nodes"]
    # Loads first: a process that ends meanwhile is then not taken for one without a share.
    loads = observer.inquire(dict.fromkeys(nodes, queries.NodeLoad()))
    status = observer.ask_naming_tasks(queries.Status(running={}))
    del status["tasks_named"]
    for node in status["nodes"]:
        load = loads.get(node["node_id"])
        node["answered"] = node["node_id"] in loads or node["node_id"] not in nodes
        node["object_store"] = load and {key: load["store"][key] for key in ("capacity", "used", "spilled")}
        for position, gpu in enumerate(node["gpus"]):
            _add_budgets(gpu, position, load)
            _add_load(gpu, load and load["gpus"][position], load["owners"] if load else {})
    _name_tasks(observer, [node for node in status["nodes"] if node["answered"]])
    return {"version": VERSION, **as_lists(status)}


def as_lists(value: Any) -> Any:
    """Arrays come off the wire as tuples."""
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return [as_lists(item) for item in value] if isinstance(value, tuple | list) else value


def _add_budgets(gpu: Row, position: int, node_load: Row | None) -> None:
    size, numa, island = node_load["layout"][position] if node_load else (0, -1, -1)
    gpu |= {
        "size": size or None,
        "numa": numa if numa >= 0 else None,
        "island": island if island >= 0 else None,
    }
    granted = node_load["budgets"] if node_load else {}
    for share in gpu["shares"]:
        # An actor that spans bundles can hold one GPU in several shares. Each shows its whole budget.
        budgets, share["capped"] = granted.get(int(share["worker_id"] or "0", 16), ({}, False))
        share["budget"] = budgets.get(position, int(share["share"] * size) or None)


def _add_load(gpu: Row, load: Row | None, owners: dict[int, int]) -> None:
    gpu |= {key: load and load[key] for key in ("memory_used", "memory_total", "utilization")}
    holders = {share["worker_id"] for share in gpu["shares"]}
    used: Counter[str] = Counter()
    gpu["others"] = []
    for pid, memory in (load["processes"] if load else {}).items():
        if pid in owners and (worker := f"{owners[pid]:016x}") in holders:
            used[worker] += memory
        else:
            gpu["others"].append({"pid": pid, "memory_used": memory, "ours": pid in owners})
    for share in gpu["shares"]:
        share["memory_used"] = used.get(share["worker_id"])
        share["over_share"] = bool(share["budget"]) and used[share["worker_id"]] > share["budget"]


def _name_tasks(observer: Observer, nodes: list[Row]) -> None:
    tasks = [
        (node["node_id"], int(share["worker_id"], 16), share)
        for node in nodes
        for gpu in node["gpus"]
        for share in gpu["shares"]
        if share["kind"] == "task"
    ]
    running = observer.running({(node, worker) for node, worker, _ in tasks})
    for _, worker, share in tasks:
        if calls := running.get(worker):
            share["name"] = calls[-1][1] or share["name"]
