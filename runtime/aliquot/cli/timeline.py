"""`aliquot timeline`: the recent calls as a trace."""

import json

import click

from aliquot._observe.calls import read_history
from aliquot._observe.observer import warn_of_silence
from aliquot._observe.trace import trace_events
from aliquot._wording import counted
from aliquot.cli._observing import address_option, observed


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True), default="timeline.json")
@address_option
def timeline(file: str, address: str | None) -> None:
    """Write the recent calls as a trace that Perfetto opens.

    FILE is timeline.json by default, and - is stdout. Each GPU has a track.
    """
    with observed(address) as observer:
        history = read_history(observer)
        warn_of_silence(len(history.silent_nodes))
    try:
        with click.open_file(file, "w") as output:
            json.dump(trace_events(history), output)
    except OSError as error:
        raise click.FileError(file, error.strerror) from error
    click.echo(f"Wrote {counted(len(history.runs), 'call')} to {file}.", err=True)
