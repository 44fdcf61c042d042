"""How a client finds the head's HTTP port, and speaks to it."""

from __future__ import annotations

import http.client
import ipaddress
import json
import os
import socket
import ssl
from collections.abc import Mapping
from contextlib import closing
from typing import IO, Any
from urllib.parse import urlsplit

from aliquot._observe.observer import observing
from aliquot._wire import queries
from aliquot._wire.security import Security
from aliquot.exceptions import AuthenticationError

_ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "ALIQUOT_ADDRESS", "RAY_ADDRESS")
_PATIENCE_SECONDS = 300.0  # A submission waits while the head takes in the job's files.


def find_url(address: str | None) -> str:
    """`address` is a URL, or anything by which `init` finds a cluster."""
    address = address or next(filter(None, map(os.environ.get, _ADDRESS_VARIABLES)), "auto")
    if address.startswith(("http://", "https://")):
        return address.rstrip("/")
    if address.startswith("ray://"):
        raise ValueError(f"{address} is for Ray Client, which aliquot does not have. Give http://HOST:8265.")
    with observing(address) as observer:
        head = next(node for node in observer.ask(queries.Nodes()) if node["head"] and node["alive"])
    if not (url := head["dashboard_url"]):
        raise ConnectionError(
            "This runtime takes no jobs, as it serves no dashboard. Start a head with "
            "`aliquot start --head`, and without --include-dashboard=false."
        )
    if ipaddress.ip_address(urlsplit(url).hostname).is_loopback and head["hostname"] != socket.gethostname():
        raise ConnectionError(
            f"The head takes jobs only on its own machine, {head['hostname']}. Submit there, or start it "
            f"with --dashboard-host=0.0.0.0."
        )
    return url


class Connection:
    """It uses no proxy and follows no redirect, so the token goes only to the address that was given."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None, verify: bool | str = True) -> None:
        self.url, self._parts, self._verify = url, urlsplit(url), verify
        if not self._parts.hostname:
            raise ValueError(f"{url!r} names no host. Write it like http://127.0.0.1:8265.")
        self._headers = {name.title(): value for name, value in (headers or {}).items()}

    def json(self, method: str, path: str, fields: object = None) -> Any:
        body = None if fields is None else json.dumps(fields).encode()
        answer = self.request(method, path, body)
        try:
            return json.loads(answer)
        except ValueError:
            raise ConnectionError(f"What answers at {self.url} is not aliquot. Check the address.") from None

    def request(self, method: str, path: str, body: bytes | IO[bytes] | None = None) -> bytes:
        """Raises ConnectionError if the head cannot be reached, and RuntimeError if it refuses."""
        headers = dict(self._headers)
        if body is not None and not isinstance(body, bytes):
            headers["Content-Length"] = str(body.seek(0, os.SEEK_END))
            body.seek(0)
        with closing(self._open()) as connection:
            if "Authorization" not in headers:
                headers["Authorization"] = f"Bearer {Security.from_environment().job_token}"
            try:
                connection.request(method, self._parts.path + path, body, headers)
                response = connection.getresponse()
                answer = response.read()
            except (OSError, http.client.HTTPException) as error:
                raise ConnectionError(
                    f"{self.url} did not answer as aliquot's HTTP port does: {error!r}"
                ) from None
        if response.status in (401, 403):
            raise AuthenticationError(
                f"{self.url} did not accept this machine's token. Copy the head's token file here, or name "
                f"it with ALIQUOT_TOKEN_FILE. If another cluster has that port, give the right one."
            )
        if response.status != 200:
            raise RuntimeError(f"{answer.decode(errors='replace').strip()} (HTTP status {response.status})")
        return answer

    def _open(self) -> http.client.HTTPConnection:
        connection = self._unopened(str(self._parts.hostname), self._parts.port)
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            raise ConnectionError(
                f"Could not connect to {self.url}: {error.strerror or error}. Check that a head runs there; "
                f"from another machine, it needs --dashboard-host=0.0.0.0."
            ) from None
        return connection

    def _unopened(self, host: str, port: int | None) -> http.client.HTTPConnection:
        if self._parts.scheme == "http":
            return http.client.HTTPConnection(host, port or 80, timeout=_PATIENCE_SECONDS, blocksize=1 << 20)
        context = ssl.create_default_context(cafile=self._verify if isinstance(self._verify, str) else None)
        if not self._verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(host, port or 443, timeout=_PATIENCE_SECONDS, context=context)
