"""Read-only HTTP. The page's own three files are open to all; every fact takes the bearer token."""

from __future__ import annotations

import asyncio
import hmac
import socket
from collections.abc import Awaitable, Callable
from importlib.resources import files

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from aliquot.dashboard._source import Source

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def serve(listener: socket.socket, token: str, address: str | None) -> None:
    """Until SIGINT or SIGTERM."""
    source = Source(address)
    try:
        web.run_app(make_app(source, token), sock=listener, print=None, access_log=None, shutdown_timeout=1)
    finally:
        source.close()


def make_app(source: Source, token: str) -> web.Application:
    registry, expected = CollectorRegistry(), f"Bearer {token}".encode()
    registry.register(source)

    @web.middleware
    async def require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in _FILES and not hmac.compare_digest(given, expected):
            text = "Send the token that `aliquot dashboard` printed, as `Authorization: Bearer TOKEN`."
            raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": "Bearer"})
        return await handler(request)

    async def state(request: web.Request) -> web.Response:
        try:
            return web.json_response(await asyncio.to_thread(source.read))
        except ConnectionError as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from error

    async def metrics(request: web.Request) -> web.Response:
        body = await asyncio.to_thread(generate_latest, registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application(middlewares=[require_token])
    app.add_routes([web.get("/state", state), web.get("/metrics", metrics)])
    app.add_routes(web.get(path, _file) for path in _FILES)
    app.on_response_prepare.append(_add_headers)
    return app


async def _file(request: web.Request) -> web.Response:
    name, kind = _FILES[request.path]
    return web.Response(
        body=files("aliquot.dashboard").joinpath(name).read_bytes(), content_type=kind, charset="utf-8"
    )


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
