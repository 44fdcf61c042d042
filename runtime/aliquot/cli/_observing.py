"""What the commands that only look at a runtime have in common."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from aliquot._observe.observer import Observer, observing
from aliquot.exceptions import RaySystemError

address_option = click.option(
    "--address", help="The runtime to look at. By default ALIQUOT_ADDRESS, or the one on this machine."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def observed(address: str | None) -> Iterator[Observer]:
    """Errors and warnings reach the user as plain lines."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's encoding.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **rest: click.echo(message, err=True)
        try:
            with observing(address) as observer:
                yield observer
        except BrokenPipeError:  # A ConnectionError too, but click ends quietly on it.
            raise
        except RaySystemError as error:
            raise click.ClickException("The runtime has ended.") from error
        except (ConnectionError, TimeoutError, ValueError) as error:
            raise click.ClickException(str(error)) from error
