"""`aliquot start`: an agent of a cluster that outlives its programs."""

from typing import Any

import click

from aliquot._wire.addresses import DEFAULT_PORT
from aliquot.cli._head_options import head_options, note_unused_head_flags
from aliquot.cli._options import PORT, JsonObject, node_options, note_unused_dashboard_flags


@click.command()
@click.option("--head", is_flag=True, help="Start a new cluster.")
@click.option("--address", metavar="HOST:PORT", help="Join the cluster whose head is there.")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1, or the one facing the head]")
@click.option("--port", type=PORT, metavar="PORT", help=f"[default: {DEFAULT_PORT} for a head, or any]")
@click.option("--labels", type=JsonObject('{"zone": "a"}'), help="Labels for selectors.")
@node_options
@head_options
def start(head: bool, port: int | None, block: bool, **flags: Any) -> None:
    """Start this machine's agent: a cluster's head, or a node of it."""
    from aliquot.cli._starting import make_plan, run_agent

    if head == bool(flags["address"]):
        raise click.UsageError("Give --head to start a cluster, or --address HOST:PORT to join one.")
    note_unused_dashboard_flags(flags, head)
    note_unused_head_flags(head)
    usual_port = DEFAULT_PORT if head else 0
    run_agent(make_plan(port=usual_port if port is None else port, **flags), block, "aliquot")
