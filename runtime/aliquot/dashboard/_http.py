"""What every HTTP port shares: bearer tokens, plain-text errors, safe headers, and the server itself."""

from __future__ import annotations

import hmac
import logging
import socket
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import bottle
from waitress.server import create_server

_THREADS = 16
_LARGEST_BODY = 600 << 20  # The largest working_dir, as a zip file.
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

Handler = Callable[..., Any]


class App(bottle.Bottle):
    def __init__(self) -> None:
        super().__init__()
        self.add_hook("after_request", lambda: bottle.response.headers.update(_HEADERS))

    def default_error_handler(self, error: bottle.HTTPError) -> str:
        bottle.response.content_type = "text/plain; charset=utf-8"
        return str(error.body)


def requires(tokens: Iterable[str], refusal: str) -> Callable[[Handler], Handler]:
    """A plugin for routes that open only to one of these bearer tokens."""
    accepted = [f"Bearer {token}".encode() for token in tokens]

    def plugin(handler: Handler) -> Handler:
        @wraps(handler)
        def checked(**arguments: Any) -> Any:
            given = bottle.request.environ.get("HTTP_AUTHORIZATION", "").encode("latin-1")
            if not any(hmac.compare_digest(given, each) for each in accepted):
                raise bottle.HTTPError(401, refusal, headers={"WWW-Authenticate": "Bearer"})
            return handler(**arguments)

        return checked

    return plugin


def serve(app: App, listener: socket.socket, takes_uploads: bool = False) -> None:
    """Answer requests, each on a thread, until this thread is interrupted."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns whenever a request has to wait.
    create_server(
        app,
        sockets=[listener],
        threads=_THREADS,
        max_request_body_size=_LARGEST_BODY if takes_uploads else 1 << 16,
        asyncore_use_poll=True,
        ident="aliquot",
    ).run()
