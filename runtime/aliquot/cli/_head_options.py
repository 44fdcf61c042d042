"""The flags of `start` that only a head uses."""

import click

from aliquot._wire.addresses import LONGEST_LEASE, SHORTEST_LEASE
from aliquot.cli._options import note_no_effect, options


def _lease(ctx: click.Context, param: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and not SHORTEST_LEASE <= seconds <= LONGEST_LEASE:
        raise click.BadParameter(f"{seconds:g} is not from {SHORTEST_LEASE} to {LONGEST_LEASE} seconds.")
    return seconds


head_options = options(
    click.option(
        "--journal",
        metavar="FOLDER",
        envvar="ALIQUOT_JOURNAL",
        help="Where a head keeps what the next one needs.  [default: under ~/.local/state/aliquot]",
    ),
    click.option(
        "--node-lease",
        type=float,
        metavar="SECONDS",
        envvar="ALIQUOT_NODE_LEASE",
        callback=_lease,
        help="How long nodes work on without their head.  [default: 45]",
    ),
)


def note_unused_head_flags(is_head: bool) -> None:
    source = click.get_current_context().get_parameter_source
    given = [
        name for name in ("journal", "node_lease") if source(name) is click.core.ParameterSource.COMMANDLINE
    ]
    if not is_head:
        note_no_effect([f"--{name.replace('_', '-')}" for name in given], "it is the head's to set")
