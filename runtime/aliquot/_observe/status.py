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
            _add_load(gpu, load and load["gpus"][position], load["owners"] if load else {})
    _name_tasks(observer, [node for node in status["nodes"] if node["answered"]])
    return {"version": VERSION, **as_lists(status)}


def as_lists(value: Any) -> Any:
    """Arrays come off the wire as tuples."""
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return [as_lists(item) for item in value] if isinstance(value, tuple | list) else value


def _add_load(gpu: Row, load: Row | None, owners: dict[int, int]) -> None:
    gpu |= {key: load and load[key] for key in ("memory_used", "memory_total", "utilization")}
    allowed: dict[str, float] = {}  # An actor that spans bundles can hold one GPU in several shares.
    for share in gpu["shares"]:
        allowed[share["worker_id"]] = allowed.get(share["worker_id"], 0) + share["share"]
    used: Counter[str] = Counter()
    gpu["others"] = []
    for pid, memory in (load["processes"] if load else {}).items():
        if pid in owners and (worker := f"{owners[pid]:016x}") in allowed:
            used[worker] += memory
        else:
            gpu["others"].append({"pid": pid, "memory_used": memory, "ours": pid in owners})
    for share in gpu["shares"]:
        memory = used.get(share["worker_id"])
        share["memory_used"] = memory
        share["over_share"] = (
            memory is not None and memory > allowed[share["worker_id"]] * gpu["memory_total"]
        )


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
