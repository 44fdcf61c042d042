"""What the commands that only look at a runtime have in common."""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from aliquot._client.session import ADDRESS_VARIABLES
from aliquot._observe.observer import CONTROLLER_SECONDS, Observer, observing
from aliquot.exceptions import RaySystemError

address_option = click.option(
    "--address", help="The runtime to look at. By default ALIQUOT_ADDRESS, or the one on this machine."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def observed(address: str | None, patience: float = CONTROLLER_SECONDS) -> Iterator[Observer]:
    """Errors and warnings reach the user as plain lines."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's encoding.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **rest: click.echo(message, err=True)
        try:
            with observing(_behind_url(address), patience) as observer:
                yield observer
        except BrokenPipeError:  # A ConnectionError too, but click ends quietly on it.
            raise
        except RaySystemError as error:
            raise click.ClickException("The runtime has ended.") from error
        except (ConnectionError, TimeoutError, ValueError) as error:
            raise click.ClickException(str(error)) from error


def _behind_url(address: str | None) -> str | None:
    """Launch scripts set RAY_ADDRESS to the head's HTTP port for jobs, and then use it for the rest too."""
    named = address or next(filter(None, map(os.environ.get, ADDRESS_VARIABLES)), "")
    if not named.startswith(("http://", "https://")):
        return address
    from aliquot._jobs.connection import Connection

    try:
        return Connection(named.rstrip("/")).json("GET", "/api/cluster")["address"]
    except RuntimeError as error:
        raise ConnectionError(f"{named} is not the HTTP port of a head: {error}") from None
