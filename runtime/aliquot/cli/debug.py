"""`aliquot debug`: a terminal for a task or an actor that has reached `breakpoint()`."""

import click

from aliquot._observe.debugger import choose_and_attach
from aliquot.cli._observing import address_option, observed


@click.command()
@click.argument("id", required=False)
@address_option
def debug(id: str | None, address: str | None) -> None:
    """Attach pdb to a task or an actor that is paused at breakpoint().

    ID is the one that the paused worker printed. It is needed only if several are paused.
    """
    with observed(address) as observer:
        try:
            choose_and_attach(observer, id)
        except LookupError as error:
            raise click.ClickException(str(error)) from None
