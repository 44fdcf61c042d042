"""`ray status`, in the layout that scripts search, and `ray health-check`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

from aliquot._core import from_units
from aliquot._wire import queries
from aliquot._wording import as_floats, printable, size
from aliquot.cli._observing import address_option, observed
from aliquot.cli._options import without_effect

_RULE = "-" * 63

Row = Mapping[str, Any]


@click.command()
@address_option
@click.option("--verbose", "-v", is_flag=True, help="Show each node's usage too.")
def status(address: str | None, verbose: bool) -> None:
    """Show the nodes, the resources in use, and what waits. The exit status is 1 if no cluster runs.

    `aliquot status` also shows who holds each GPU, and why anything waits.
    """
    with observed(address) as observer:
        nodes, demand = observer.ask(queries.Nodes()), observer.ask(queries.Demand())
    click.echo("\n".join(map(printable, _report(nodes, demand, verbose))))


@click.command()
@address_option
@without_effect("the head answers for all its parts", "--component")
@without_effect("only a head of the same version answers", switches="--skip-version-check")
def health_check(address: str | None) -> None:
    """Exit with status 0 if the cluster's head answers, and 1 if not."""
    with observed(address) as observer:
        observer.ask(queries.Barrier())


def _report(nodes: list[Row], demand: Row, verbose: bool) -> Iterator[str]:
    alive = [node for node in nodes if node["alive"]]
    # Scripts count the lines that have "node_" in them, so those of lost nodes have none.
    lost = [f" {node['host']}: {node['death']}" for node in nodes if not node["alive"]]
    yield from ("Node status", _RULE, "Active:")
    yield from (f" 1 node_{node['id']}" for node in alive)
    yield from ("Recent failures:", *(lost or [" (no failures)"]))
    yield from ("", "Resources", _RULE, "Total Usage:", *_usage(alive))
    yield from ("", "Pending Demands:", *(list(_demands(demand)) or [" (no resource demands)"]))
    for node in alive if verbose else ():
        yield from ("", f"Node: {node['name'] or node['hostname']}", f" Id: {node['id']}", " Usage:")
        yield from (f" {line}" for line in _usage([node]))


def _usage(nodes: Iterable[Row]) -> Iterator[str]:
    total: Counter[str] = Counter()
    free: Counter[str] = Counter()
    for node in nodes:
        total.update(node["total"])
        free.update(node["free"])
    for name in sorted(total):
        if not name.startswith(("node:", "accelerator_type:")) and "_group_" not in name:
            used, offered = from_units(total[name] - free[name]), from_units(total[name])
            in_bytes = name in ("memory", "object_store_memory")
            amounts = f"{size(used)}/{size(offered)}".replace(" ", "") if in_bytes else f"{used}/{offered}"
            yield f" {amounts} {name}"


def _demands(demand: Row) -> Iterator[str]:
    work: Counter[str] = Counter()
    for waiting in demand["waiting"]:
        work[str(as_floats(waiting["amounts"]))] += waiting["count"]
    yield from (f" {shape}: {count}+ pending tasks/actors" for shape, count in work.items())
    groups: Counter[str] = Counter()
    for group in demand["groups"]:
        bundles = Counter(str(as_floats(bundle)) for bundle in group["bundles"])
        groups[
            ", ".join(f"{shape} * {count}" for shape, count in bundles.items()) + f" ({group['strategy']})"
        ] += 1
    yield from (f" {shape}: {count}+ pending placement groups" for shape, count in groups.items())
