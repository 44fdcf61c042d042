"""The routes that only read. The page's own files are open to all, and every fact takes a token."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import bottle
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.registry import Collector

from aliquot.dashboard._http import App, Handler, requires
from aliquot.dashboard._source import Source
from aliquot.exceptions import RaySystemError

_PAGE = Path(__file__).with_name("page")
_KINDS = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_REFUSAL = "Send the token that ends the dashboard's link, as `Authorization: Bearer TOKEN`."


def add_page(app: App, source: Source, tokens: Sequence[str]) -> None:
    files = {f"/{path.relative_to(_PAGE)}": path for path in _PAGE.rglob("*") if path.suffix in _KINDS}
    files["/"] = files.pop("/index.html")
    get_facts = partial(app.get, apply=[requires(tokens, _REFUSAL), _with_status_codes])

    @app.get(list(files))
    def file() -> bytes:
        path = files[bottle.request.path]
        bottle.response.content_type = f"{_KINDS[path.suffix]}; charset=utf-8"
        return path.read_bytes()

    get_facts("/state")(source.state)
    get_facts("/pulse")(source.pulse)

    @get_facts(f"/view/<name:re:{'|'.join(source.view_names)}>")
    def view(name: str) -> str:
        reading = source.view(name, dict(parse_qsl(bottle.request.query_string)))
        bottle.response.content_type = "application/json"
        fresh_seconds = max(reading.stale_at - time.monotonic(), 0)
        return f'{{"read_at": {reading.read_at}, "fresh_seconds": {fresh_seconds}, "data": {reading.json}}}'

    add_metrics(app, source, tokens)


def add_metrics(app: App, collector: Collector, tokens: Sequence[str] | None) -> None:
    """With None for `tokens`, anyone who can reach the port can read them."""
    registry = CollectorRegistry()
    registry.register(collector)

    @app.get("/metrics", apply=None if tokens is None else requires(tokens, _REFUSAL))
    def metrics() -> bytes:
        bottle.response.content_type = CONTENT_TYPE_LATEST
        return generate_latest(registry)


def _with_status_codes(handler: Handler) -> Handler:
    def answer(**arguments: Any) -> Any:
        try:
            return handler(**arguments)
        except ValueError as error:
            raise bottle.HTTPError(400, str(error)) from error
        except (ConnectionError, RaySystemError) as error:
            raise bottle.HTTPError(503, str(error)) from error

    return answer
