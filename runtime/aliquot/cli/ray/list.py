"""`ray list` and `ray summary`."""

import json

import click
import yaml

from aliquot._observe.listings import LISTINGS
from aliquot._observe.summaries import SUMMARIES, summarize
from aliquot.cli._observing import address_option, observed
from aliquot.cli._tables import table
from aliquot.cli.list import filter_option, limit_option, read_rows

_KINDS = {"placement-groups" if kind == "groups" else kind: kind for kind in LISTINGS}
_timeout_option = click.option("--timeout", type=click.FloatRange(min=0), default=30, help="Seconds to wait.")


@click.command("list")
@click.argument("resource", type=click.Choice(list(_KINDS)))
@click.option("--format", "form", type=click.Choice(["default", "table", "json", "yaml"]), default="default")
@click.option("--detail", is_flag=True, help="Print every field, as YAML unless --format says otherwise.")
@_timeout_option
@filter_option
@limit_option
@address_option
def list_command(
    resource: str,
    form: str,
    detail: bool,
    timeout: float,
    filters: tuple[str, ...],
    limit: int,
    address: str | None,
) -> None:
    """List what exists, and what has lately ended."""
    kind = _KINDS[resource]
    rows = read_rows(address, kind, filters, limit, timeout)
    if form == "json":
        click.echo(json.dumps(rows))
    elif form == "yaml" or (detail and form == "default"):
        click.echo(yaml.safe_dump(rows, sort_keys=False, explicit_start=True), nl=False)
    else:
        click.echo(table(kind, rows))


@click.command()
@click.argument("resource", type=click.Choice(list(SUMMARIES)))
@_timeout_option
@address_option
def summary(resource: str, timeout: float, address: str | None) -> None:
    """Count tasks, actors or objects by name and state, and print that as YAML."""
    with observed(address, timeout) as observer:
        click.echo(yaml.safe_dump(summarize(observer, resource)["cluster"], sort_keys=False), nl=False)
