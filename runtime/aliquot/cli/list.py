"""`aliquot list`: actors, tasks, groups, nodes or objects."""

import json
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import click
from rich.cells import cell_len

from aliquot._observe.listings import LISTINGS, Filter, list_rows
from aliquot._wording import printable, size
from aliquot.cli._observing import address_option, json_option, observed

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
        "STATE": "state",
        "RESOURCES": lambda node: _pairs(node["resources_total"]),
    },
    "objects": {
        "ID": "object_id",
        "STATE": "state",
        "SIZE": lambda row: row["object_size"] and size(row["object_size"]),
        "HOLDERS": "holders",
        "NODES": lambda row: " ".join(id[:6] for id in row["node_ids"]),
    },
    "jobs": {
        "ID": "job_id",
        "SUBMISSION": "submission_id",
        "STATUS": "status",
        "PID": "driver_pid",
        "COMMAND": "entrypoint",
    },
    "workers": {
        "ID": "worker_id",
        "TYPE": "worker_type",
        "ALIVE": "is_alive",
        "NODE": _node,
        "PID": "pid",
        "JOB": "job_id",
    },
}


@click.command("list")
@click.argument("kind", type=click.Choice(list(LISTINGS)))
@click.option(
    "--filter", "-f", "filters", multiple=True, metavar="FIELD=VALUE", help="Or FIELD!=VALUE. Repeatable."
)
@click.option("--limit", type=click.IntRange(min=1), default=100, show_default=True, help="The most rows.")
@json_option
@address_option
def list_command(kind: str, filters: tuple[str, ...], limit: int, as_json: bool, address: str | None) -> None:
    """List what exists, and what has lately ended."""
    parsed = [_parse(text) for text in filters]
    with observed(address) as observer:
        rows, count = list_rows(observer, kind, parsed, limit)
    click.echo(json.dumps(rows, indent=2) if as_json else _table(_COLUMNS[kind], rows))
    if count > limit:
        click.echo(f"That is {limit:,} of at least {count:,}. Raise --limit, or use --filter.", err=True)


def _parse(text: str) -> Filter:
    if match := re.fullmatch(r"\s*(\w+)\s*(!?=)\s*(.*)", text):
        return match[1], match[2], match[3]
    raise click.BadParameter(f"{text!r} is not FIELD=VALUE or FIELD!=VALUE.", param_hint="--filter")


def _table(columns: Mapping[str, str | Callable[[Row], object]], rows: list[dict[str, Any]]) -> str:
    """One line for each row, however wide, so that `grep` finds whole rows."""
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
