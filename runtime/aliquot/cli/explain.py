"""`aliquot explain`: why something waits."""

import re

import click

from aliquot._observe import explanations
from aliquot._observe.calls import task_rows
from aliquot._observe.listings import parse_id
from aliquot._observe.observer import Observer
from aliquot._spelling import hint
from aliquot._wire import queries
from aliquot._wording import printable
from aliquot.cli._observing import address_option, observed

MOST_EXPLAINED = 20


@click.command()
@click.argument("subject", required=False)
@address_option
def explain(subject: str | None, address: str | None) -> None:
    """Say why a call, an actor or a placement group waits.

    SUBJECT is an id, as in `aliquot list` or a reference's repr, or the name of a function, a method,
    an actor, its class or a group. Without one, every kind of unfinished work is explained.
    """
    with observed(address) as observer:
        by_id = re.fullmatch(r"(?:\w+\((?:.*, )?)?([0-9a-fA-F]{16})\)?", subject or "")
        ids = [parse_id(by_id[1], "SUBJECT")] if by_id else _find(observer, subject)
        for text in dict.fromkeys(explanations.of_id(observer, id) for id in ids[:MOST_EXPLAINED]):
            click.echo(printable(text))
    if len(ids) > MOST_EXPLAINED:
        click.echo(f"There are {len(ids) - MOST_EXPLAINED:,} more. Give a name or an id.")
    if not ids:
        click.echo("Nothing is waiting or running.")


def _find(observer: Observer, name: str | None) -> list[int]:
    """One id for each kind of work that has this name, or, given none, that is unfinished."""
    found: list[tuple[tuple[str, ...], str, str]] = []  # Names, state, id.
    for group in observer.ask(queries.GroupRows(dead_too=False)):
        found.append(((group["name"],), group["state"], group["placement_group_id"]))
    for actor in observer.ask(queries.ActorRows(dead_too=False)):
        found.append(((actor["name"], actor["class_name"]), actor["state"], actor["actor_id"]))
    for task in task_rows(observer)[0]:
        if task["end_time_ms"] is None:
            found.append(((task["name"], task["name"].rpartition(".")[2]), task["state"], task["task_id"]))
    chosen: dict[object, int] = {}
    for names, state, id in found:
        if name in names or (name is None and state not in ("ALIVE", "CREATED")):
            chosen.setdefault((names, state), int(id, 16))
    if name is not None and not chosen:
        known = sorted({each for names, _, _ in found for each in names if each})
        advice = printable(hint(name, known)) if known else "See `aliquot list`."
        raise click.ClickException(f"No actor, group or unfinished call is named {name!r}. {advice}")
    return list(chosen.values())
