"""`aliquot dashboard`: one live, read-only page."""

import os
import re
import secrets
import socket

import click

from aliquot.cli._observing import address_option, observed

TOKEN_VARIABLE = "ALIQUOT_DASHBOARD_TOKEN"
SHORTEST_TOKEN = 16


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8265, show_default=True, help="0 takes a free one."
)
@address_option
def dashboard(port: int, address: str | None) -> None:
    """Serve a live page, and Prometheus metrics, on 127.0.0.1.

    The link that this prints carries a new token, unless ALIQUOT_DASHBOARD_TOKEN gives one.
    """
    try:
        from aliquot.dashboard._server import serve
    except ModuleNotFoundError as error:
        raise click.ClickException(
            "The dashboard needs an extra: pip install 'aliquot[dashboard]'"
        ) from error
    token = _token()
    with observed(address):  # A wrong address is better reported here than on the page.
        pass
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise click.ClickException(
            f"Port {port} cannot be used: {reason}. Choose another with --port."
        ) from error
    with listener:
        click.echo(f"http://127.0.0.1:{listener.getsockname()[1]}/#{token}")
        serve(listener, token, address)


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or secrets.token_urlsafe(24)
    if not re.fullmatch(rf"[A-Za-z0-9._~+/=-]{{{SHORTEST_TOKEN},}}", token):
        raise click.ClickException(
            f"{TOKEN_VARIABLE} must be at least {SHORTEST_TOKEN} letters, digits or any of ._~+/=-. "
            f"Make one with `openssl rand -hex 24`, or unset it."
        )
    return token
