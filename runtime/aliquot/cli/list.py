"""`aliquot list`: actors, tasks, groups, nodes, objects, workers or jobs."""

import json
import re
from typing import Any

import click

from aliquot._observe.listings import LISTINGS, Filter, list_rows
from aliquot._observe.observer import CONTROLLER_SECONDS
from aliquot.cli._observing import address_option, json_option, observed
from aliquot.cli._tables import table

filter_option = click.option(
    "--filter", "-f", "filters", multiple=True, metavar="FIELD=VALUE", help="Or FIELD!=VALUE. Repeatable."
)
limit_option = click.option(
    "--limit", type=click.IntRange(min=1), default=100, show_default=True, help="The most rows."
)


@click.command("list")
@click.argument("kind", type=click.Choice(list(LISTINGS)))
@filter_option
@limit_option
@json_option
@address_option
def list_command(kind: str, filters: tuple[str, ...], limit: int, as_json: bool, address: str | None) -> None:
    """List what exists, and what has lately ended."""
    rows = read_rows(address, kind, filters, limit)
    click.echo(json.dumps(rows, indent=2) if as_json else table(kind, rows))


def read_rows(
    address: str | None, kind: str, filters: tuple[str, ...], limit: int, patience: float = CONTROLLER_SECONDS
) -> list[dict[str, Any]]:
    """If rows are left out, this says so on stderr as the command ends."""
    parsed = [_parse(text) for text in filters]
    with observed(address, patience) as observer:
        rows, count = list_rows(observer, kind, parsed, limit)
    if count > limit:
        notice = f"That is {limit:,} of at least {count:,}. Raise --limit, or use --filter."
        click.get_current_context().call_on_close(lambda: click.echo(notice, err=True))
    return rows


def _parse(text: str) -> Filter:
    if match := re.fullmatch(r"\s*(\w+)\s*(!?=)\s*(.*)", text):
        return match[1], match[2], match[3]
    raise click.BadParameter(f"{text!r} is not FIELD=VALUE or FIELD!=VALUE.", param_hint="--filter")
