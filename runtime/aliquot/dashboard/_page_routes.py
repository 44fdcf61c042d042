"""The routes that only read. The page's own three files are open to all, and every fact takes a token."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import bottle
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.registry import Collector

from aliquot.dashboard._http import App, requires
from aliquot.dashboard._source import Source

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_REFUSAL = "Send the token that ends the dashboard's link, as `Authorization: Bearer TOKEN`."


def add_page(app: App, source: Source, tokens: Sequence[str]) -> None:
    @app.get(list(_FILES))
    def file() -> bytes:
        name, kind = _FILES[bottle.request.path]
        bottle.response.content_type = f"{kind}; charset=utf-8"
        return files("aliquot.dashboard").joinpath(name).read_bytes()

    @app.get("/state", apply=requires(tokens, _REFUSAL))
    def state() -> dict[str, Any]:
        try:
            return source.read()
        except ConnectionError as error:
            raise bottle.HTTPError(503, str(error)) from error

    add_metrics(app, source, tokens)


def add_metrics(app: App, collector: Collector, tokens: Sequence[str] | None) -> None:
    """With None for `tokens`, anyone who can reach the port can read them."""
    registry = CollectorRegistry()
    registry.register(collector)

    @app.get("/metrics", apply=None if tokens is None else requires(tokens, _REFUSAL))
    def metrics() -> bytes:
        bottle.response.content_type = CONTENT_TYPE_LATEST
        return generate_latest(registry)
