"""`aliquot status`: who holds each GPU, and what waits."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from aliquot._gpu_memory import SMALLEST
from aliquot._observe.observer import Observer
from aliquot._observe.status import read_status
from aliquot._wording import counted, duration, printable, size
from aliquot.cli._observing import address_option, json_option, observed

WATCH_SECONDS = 1.0
BAR_CELLS = 20
MOST_LOST = 5
_COLOURS = {"actor": "blue", "task": "green", "kept": "cyan", "exiting": "magenta", "reserved": "yellow"}
_NOTES = {"reserved": "reserved, idle", "kept": "idle, kept for {}", "exiting": "{}, exiting"}
_UNLISTED = ("node:", "accelerator_type:", "object_store_memory")

Row = Mapping[str, Any]


@click.command()
@address_option
@json_option
@click.option("--watch", is_flag=True, help="Look again every second; with --json, a line each time.")
def status(address: str | None, as_json: bool, watch: bool) -> None:
    """Show who holds each GPU, and why anything waits."""
    console = Console(highlight=False)
    with observed(address) as observer, suppress(KeyboardInterrupt):
        if as_json:
            for found in _readings(observer, watch):
                click.echo(json.dumps(found, indent=None if watch else 2))
        elif watch and console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                for found in _readings(observer, watch):
                    live.update(render(found, console.options.ascii_only), refresh=True)
        else:
            for found in _readings(observer, watch):
                console.print(render(found, console.options.ascii_only))


def _readings(observer: Observer, watch: bool) -> Iterator[Row]:
    yield read_status(observer)
    while watch:
        time.sleep(WATCH_SECONDS)
        yield read_status(observer)


def render(found: Row, ascii_only: bool) -> RenderableType:
    cells = "#=." if ascii_only else "█▒·"
    sections = [Group(*_node(node, cells)) for node in found["nodes"]]
    plan = found["autoscaler"]
    for title, lines in {
        "Lost nodes": [_lost(node) for node in found["lost_nodes"][:MOST_LOST] if node["lost_at"]],
        "Waiting": [_waiting(row) for row in found["waiting"]],
        "Standing requests": [_request(row) for row in found["requests"]],
        "Autoscaler": [] if plan is None else _plan(plan),
    }.items():
        if lines:
            sections.append(Group(Text(title, "bold"), Padding.indent(Group(*lines), 2)))
    return Group(*(part for section in sections for part in (section, Text())), _summary(found))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _node(node: Row, cells: str) -> Iterator[RenderableType]:
    facts = [
        _use(name, node) for name in node["total"] if not name.startswith(_UNLISTED) and name != "memory"
    ]
    if store := node["object_store"]:
        spilled = f", {size(store['spilled'])} spilled" if store["spilled"] else ""
        facts.append(f"objects {size(store['used'])}/{size(store['capacity'])}{spilled}")
    title = _text(node["name"] + " (head)" * node["head"], "bold") + _text(
        "  " + "  ".join(facts), "not bold"
    )
    yield title if node["answered"] else title + Text("  ! its agent does not answer", "red")
    if node["draining"]:
        until = f", until {_clock(node['drain_deadline'])}" if node["drain_deadline"] else ""
        yield _text(f"  ! draining{until}: {node['draining']}", "yellow")
    for gpu in node["gpus"]:
        is_uuid = gpu["id"].startswith(("GPU-", "MIG-"))
        name = _text(f"  {gpu['id'][:12]}  " if is_uuid else f"  GPU {gpu['id']}  ")
        if failure := gpu["failure"]:
            yield name + _text(f"! failed, and gets no work: {failure}", "bold red")
        else:
            yield name + _bar(gpu, cells) + _text(f"  {_load(gpu)}")
        if gpu["shares"] or gpu["others"]:
            yield Padding.indent(_holders(gpu), 4)


def _lost(node: Row) -> Text:
    return _text(node["name"], "red") + _text(f", at {_clock(node['lost_at'])}: {node['death']}", "default")


def _clock(seconds: float) -> str:
    """With the date, unless it is today's."""
    then = time.localtime(seconds)
    return time.strftime("%H:%M:%S" if then[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M:%S", then)


def _use(name: str, node: Row) -> str:
    total = node["total"][name]
    return f"{name} {round(total - node['available'].get(name, 0), 4):.12g}/{total:.12g}"


def _bar(gpu: Row, cells: str) -> Text:
    bar, reached = Text(), 0.0
    for share in gpu["shares"]:
        reached += share["share"]
        cell = cells[share["kind"] in ("reserved", "kept")]
        bar.append(cell * (max(1, round(reached * BAR_CELLS)) - len(bar)), _COLOURS[share["kind"]])
    return bar.append(cells[2] * (BAR_CELLS - len(bar)), "dim")


def _load(gpu: Row) -> str:
    facts = [f"{gpu['free']:g} free" if gpu["shares"] else "free", gpu["model"]]
    if gpu["memory_total"] is not None:
        facts.append(f"{size(gpu['memory_used'])}/{size(gpu['memory_total'])}")
    elif gpu["size"]:
        facts.append(size(gpu["size"]))
    if gpu["utilization"] is not None:
        facts.append(f"{gpu['utilization']}% busy")
    return "  ".join(filter(None, facts))


def _holders(gpu: Row) -> Table:
    rows = [
        (
            _text(f"{share['share']:g}", _COLOURS[share["kind"]]),
            _text(_NOTES.get(share["kind"], share["kind"] + " {}").format(share["name"])),
            _text(f"pid {share['pid']}" if share["pid"] else "", "dim"),
            _text(f"group {share['group']}, bundle {share['bundle']}" if share["group"] else ""),
            _marked(_use_of_budget(share), "over its share" if share["over_share"] else ""),
        )
        for share in gpu["shares"]
    ]
    for other in gpu["others"]:
        mark = "holds no share of it" if other["ours"] else "not started by aliquot"
        pid = _text(f"pid {other['pid']}", "dim")
        rows.append((Text("-"), Text("process"), pid, Text(), _marked(size(other["memory_used"]), mark)))
    table = Table.grid(padding=(0, 2))
    used = [column for column in zip(*rows, strict=True) if any(column)]
    for _ in used:
        table.add_column(overflow="fold")
    for row in zip(*used, strict=True):
        table.add_row(*row)
    return table


def _use_of_budget(share: Row) -> str:
    used = "" if share["memory_used"] is None else size(share["memory_used"])
    if share["budget"] is None:
        return used
    budget = size(share["budget"]) + ", capped" * share["capped"]
    return f"{used} of {budget}" if used else budget


def _marked(text: str, mark: str) -> Text:
    return Text(text) + Text(mark and f" ! {mark}", "bold red")


def _waiting(row: Row) -> Text:
    times = f" x {row['count']:,}" if row["count"] > 1 else ""
    since = "" if row["seconds"] is None else f", for {duration(row['seconds'])}"
    subject = _text(f"{row['kind']} {row['name']}{times}", "yellow")
    return Text.assemble(subject, _text(f"{since}: {row['cause']}. "), _text(row["fix"], "dim"))


def _with_sizes(resources: Row) -> Row:
    """A small amount of "gpu_memory" is a custom resource, and not bytes."""
    return {
        name: size(amount) if name.endswith("memory") and amount >= SMALLEST else amount
        for name, amount in resources.items()
    }


def _request(row: Row) -> Text:
    bundles = ", ".join(f"{each['count']} x {_with_sizes(each['resources'])}" for each in row["bundles"])
    return _text(f"job {row['job_id']}: {bundles}" + ", on top of its work" * row["additive"])


def _plan(plan: Row) -> list[Text]:
    draining = [f"Draining {counted(len(plan['draining']), 'idle node')}."] if plan["draining"] else []
    return [_text(line) for line in [*plan["reasons"], *draining] or ["Nothing to do."]]


def _summary(found: Row) -> Text:
    counts = found["counts"]
    parts = [
        counted(len(found["nodes"]), "node"),
        counted(sum(counts["actors"].values()), "actor"),
        counted(sum(counts["groups"].values()), "placement group"),
        f"{sum(counts['waiting'].values()):,} waiting for resources",
    ]
    if (head := found["head"])["restarts"]:
        parts.append(
            f"head restarted {counted(head['restarts'], 'time')}, last at {_clock(head['started_at'])}"
        )
    return Text(", ".join(parts), "dim")
