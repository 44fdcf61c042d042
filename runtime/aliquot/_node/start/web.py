"""A node's HTTP ports, and the process that serves them.

The agent opens the ports, but starts the server only when the first connection comes. So a node that nobody
looks at pays nothing, and a slow request can never hold up the agent.
"""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from aliquot._folders import state_folder
from aliquot._interpreter import command_for
from aliquot._wire.addresses import DEFAULT_HTTP_PORT, join_address, resolve
from aliquot._wire.security import Security
from aliquot._wire.specs import NodeSpec


class WebOptions(NamedTuple):
    dashboard: bool = False  # The page and job submission, which only a head serves.
    dashboard_host: str = "127.0.0.1"
    dashboard_port: int | None = None  # By default the usual one, or any if that is taken.
    metrics_port: int | None = None  # None for no such port, and 0 for any.
    log_folder: str | None = None  # Where the logs of jobs go, if not to the user's state folder.
    environ: Mapping[str, str] | None = None  # What jobs start with, if not the agent's variables.


class WebPorts:
    def __init__(self, options: WebOptions, security: Security, node_host: str) -> None:
        """Raises ValueError if a port cannot be opened."""
        self._options, self._security = options, security
        self._listeners: dict[str, socket.socket] = {}
        self._loop = asyncio.get_running_loop()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        if options.dashboard:
            self._listeners["dashboard"] = self._open_dashboard()
        if options.metrics_port is not None:
            self._listeners["metrics"] = _open(node_host, options.metrics_port, "metrics")

    def describe(self, spec: NodeSpec) -> NodeSpec:
        """The node's description, with its ports."""
        if dashboard := self._listeners.get("dashboard"):
            host, port = dashboard.getsockname()[:2]
            host = spec.host if ipaddress.ip_address(host).is_unspecified else host
            spec = spec._replace(dashboard_url=f"http://{join_address(host, port)}")
        if metrics := self._listeners.get("metrics"):
            spec = spec._replace(metrics_port=metrics.getsockname()[1])
        return spec

    @contextmanager
    def serving(self, agent_address: str, node_id: str, cluster_name: str = "") -> Iterator[None]:
        """Answer requests while the block runs, and close the ports after it."""
        cluster_name = cluster_name or f"{time.strftime('%Y%m%d-%H%M%S')}-{node_id[:6]}"
        self._settings = {
            "address": agent_address,
            "node_id": node_id,
            "token": self._security.token,
            "listeners": {name: listener.fileno() for name, listener in self._listeners.items()},
            "jobs_folder": os.path.join(self._options.log_folder or state_folder(), "jobs", cluster_name),
        }
        self._await_connection()
        try:
            yield
        finally:
            self._end_server()
            for listener in self._listeners.values():
                self._loop.remove_reader(listener.fileno())
                listener.close()

    def _open_dashboard(self) -> socket.socket:
        host, port = self._options.dashboard_host, self._options.dashboard_port
        if self._security.tls and not ipaddress.ip_address(resolve(host)[0]).is_loopback:
            raise ValueError(
                f"This cluster uses TLS, but jobs sent to {host} would cross the network in the clear. "
                f"Leave the dashboard's host at 127.0.0.1, and reach it through an SSH tunnel."
            )
        if port is None:
            with suppress(ValueError):
                return _open(host, DEFAULT_HTTP_PORT, "the dashboard")
        return _open(host, port or 0, "the dashboard")

    def _await_connection(self) -> None:
        for listener in self._listeners.values():
            listener.setblocking(False)
            self._loop.add_reader(listener.fileno(), self._start_server)

    def _start_server(self) -> None:
        for listener in self._listeners.values():
            self._loop.remove_reader(listener.fileno())
        ours, theirs = socket.socketpair()  # Each side learns of the other's end when this closes.
        try:
            with theirs:
                ours.sendall(json.dumps(self._settings).encode() + b"\n")
                process = subprocess.Popen(
                    command_for("aliquot.dashboard._process", "aliquot-http"),
                    env=self._options.environ,
                    stdin=theirs.fileno(),
                    pass_fds=[listener.fileno() for listener in self._listeners.values()],
                    start_new_session=True,
                )
        except OSError as error:
            print(f"aliquot: the HTTP server could not start: {error}", file=sys.stderr)
            ours.close()
            self._on_server_end()
            return
        self._server = process, ours
        self._loop.add_reader(ours.fileno(), self._on_server_end)

    def _on_server_end(self) -> None:
        """Callers that wait are turned away, so that a server that cannot start is not tried without end."""
        for listener in self._listeners.values():
            with suppress(OSError):
                while True:
                    listener.accept()[0].close()
        self._end_server()
        self._await_connection()

    def _end_server(self) -> None:
        if self._server is not None:
            (process, connection), self._server = self._server, None
            self._loop.remove_reader(connection.fileno())
            connection.close()
            process.kill()
            process.wait()


def _open(host: str, port: int, purpose: str) -> socket.socket:
    ip = resolve(host)[0]
    try:
        return socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    except OSError as error:
        fix = "Choose another port." if error.errno != errno.EADDRNOTAVAIL else "Give this machine's address."
        reason = os.strerror(error.errno or 0)
        raise ValueError(
            f"Could not listen on {join_address(host, port)} for {purpose}: {reason}. {fix}"
        ) from None
