"""`aliquot logs`: what workers have lately printed."""

from contextlib import suppress

import click

from aliquot._observe.listings import output_lines
from aliquot._wire import queries
from aliquot._wire.specs import Printout
from aliquot._wording import printable
from aliquot.cli._observing import address_option, observed


@click.command()
@click.argument("source", required=False)
@click.option("--node", default="", help="Only from the node whose id starts with this.")
@click.option("--tail", type=click.IntRange(min=0), metavar="N", help="Only the last N lines.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing new lines.")
@address_option
def logs(source: str | None, node: str, tail: int | None, follow: bool, address: str | None) -> None:
    """Print the workers' recent stdout and stderr.

    SOURCE is a pid, an actor's id or name, or the name that the lines are labelled with.
    """
    shown = 0
    with observed(address) as observer, suppress(KeyboardInterrupt):
        actors = observer.ask(queries.ActorRows(dead_too=True)) if source else ()
        named = {
            int(actor["actor_id"], 16) for actor in actors if source in (actor["name"], actor["actor_id"])
        }

        def is_wanted(printout: Printout) -> bool:
            matches = source in (None, str(printout.pid), printout.label) or printout.actor in named
            return matches and printout.node.startswith(node)

        for printout, line in output_lines(observer, is_wanted, -1 if tail is None else tail, follow):
            click.echo(f"({printable(printout.label)} pid={printout.pid}) {line}")
            shown += 1
    if not shown and not follow:
        click.echo("No recent output" + (f" is from {source!r}." if source else "."), err=True)
