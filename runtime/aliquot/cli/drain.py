"""`aliquot drain`: move what a node has to the others, and then end it."""

import math
import time
from typing import Any

import click

from aliquot._observe.observer import Observer
from aliquot._spelling import hint
from aliquot._wire import queries
from aliquot._wording import printable
from aliquot.cli._observing import address_option, observed
from aliquot.exceptions import RaySystemError

_LOOK_SECONDS = 0.2
_SHORTEST_ID = 4


@click.command()
@click.argument("node")
@click.option(
    "--deadline",
    type=click.FloatRange(min=0),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long work that cannot be moved may go on.",
)
@click.option("--reason", default="", help="Shown in the errors of the work that is cut short.")
@click.option("--wait/--no-wait", default=True, show_default=True, help="Return once the node has left.")
@address_option
def drain(node: str, deadline: float, reason: str, wait: bool, address: str | None) -> None:
    """Take a node out of the cluster without losing what it holds.

    The node gets no new work. Its objects, its placement groups' bundles and its actors that can restart
    move to other nodes. Its agent exits once nothing is left, or shortly after the deadline.

    NODE is a node's id or the start of it, as in `aliquot list nodes`, or its name, host name or IP address.
    """
    if not math.isfinite(deadline):
        raise click.BadParameter(f"{deadline} is not a number of seconds.", param_hint="--deadline")
    with observed(address) as observer:
        found = _find(observer.ask(queries.Nodes()), node)
        if found["head"]:
            raise click.ClickException("That is the head, which cannot be drained. `aliquot stop` ends it.")
        title = printable(f"the node {found['id']} on {found['hostname']}")
        if found["alive"]:
            observer.ask(queries.Drain(found["id"], float(deadline), reason or "`aliquot drain` was run"))
            click.echo(f"Draining {title}. Its remaining work is ended within {deadline:g} s.")
        if wait or not found["alive"]:
            click.echo(printable(f"The node has left: {_wait_for_end(observer, found['id'])}."))


def _find(nodes: list[dict[str, Any]], given: str) -> dict[str, Any]:
    def names(node: dict[str, Any]) -> list[str]:
        return [node[key] for key in ("name", "hostname", "host", "address") if node[key]]

    matches = [
        node
        for node in nodes
        if given in names(node) or (len(given) >= _SHORTEST_ID and node["id"].startswith(given.lower()))
    ]
    matches = [node for node in matches if node["alive"]] or matches[-1:]
    if len(matches) > 1:
        ids = ", ".join(node["id"] for node in matches)
        raise click.ClickException(f"{given!r} fits {len(matches)} nodes. Give one of their ids: {ids}.")
    if not matches:
        known = sorted({name for node in nodes if node["alive"] for name in names(node)})
        raise click.ClickException(
            f"The cluster has no node {given!r}. {printable(hint(given, known))} See `aliquot list nodes`."
        )
    return matches[0]


def _wait_for_end(observer: Observer, id: str) -> str:
    while True:
        try:
            node = next((node for node in observer.ask(queries.Nodes()) if node["id"] == id), None)
        except RaySystemError:
            if observer.client.identity.node != id:
                raise
            return "it was this machine's, and its agent has exited"
        if node is None or not node["alive"]:
            return node["death"] if node else "it was drained"
        time.sleep(_LOOK_SECONDS)
