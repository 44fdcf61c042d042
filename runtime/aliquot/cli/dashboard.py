"""`aliquot dashboard`: one live, read-only page."""

import os
import re
import secrets
import signal
import socket
import threading
from contextlib import closing, suppress

import click

from aliquot._wire.addresses import DEFAULT_HTTP_PORT
from aliquot.cli._observing import address_option, observed

TOKEN_VARIABLE = "ALIQUOT_DASHBOARD_TOKEN"
SHORTEST_TOKEN = 16


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), help="0 takes a free one.  [default: 8265 if it is free]"
)
@address_option
def dashboard(port: int | None, address: str | None) -> None:
    """Serve a live page, and Prometheus metrics, on 127.0.0.1.

    The link that this prints carries a new token, unless ALIQUOT_DASHBOARD_TOKEN gives one.
    """
    from aliquot.dashboard._http import App, serve
    from aliquot.dashboard._page_routes import add_page
    from aliquot.dashboard._source import Source

    token = _token()
    with observed(address):  # A wrong address is better reported here than on the page.
        pass
    app, source = App(), Source(address)
    add_page(app, source, [token])
    listener = _listen(port)
    with closing(source), suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        click.echo(f"http://127.0.0.1:{listener.getsockname()[1]}/#{token}")
        # On this thread, the server would answer Ctrl-C by waiting for the requests that it has begun.
        server = threading.Thread(target=serve, args=(app, listener), daemon=True)
        server.start()
        server.join()


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", DEFAULT_HTTP_PORT if port is None else port))
    except OSError as error:
        if port is None:  # A head on this machine usually has it.
            return _listen(0)
        reason = os.strerror(error.errno or 0)
        raise click.ClickException(
            f"Port {port} cannot be used: {reason}. Choose another with --port."
        ) from error


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or secrets.token_urlsafe(24)
    if not re.fullmatch(rf"[A-Za-z0-9._~+/=-]{{{SHORTEST_TOKEN},}}", token):
        raise click.ClickException(
            f"{TOKEN_VARIABLE} must be at least {SHORTEST_TOKEN} letters, digits or any of ._~+/=-. "
            f"Make one with `openssl rand -hex 24`, or unset it."
        )
    return token
