"""What an agent with a TCP port is to be, and the first steps that a head and a node share."""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import os
import pickle
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aliquot._core import memfd_create
from aliquot._interpreter import outlive_warning_signals
from aliquot._node.agent.agent import Agent
from aliquot._node.cluster.heartbeat import DEFAULT_LEASE
from aliquot._node.cluster.neighbours import Neighbours
from aliquot._node.machine.exits import watch_exit
from aliquot._node.machine.resources import NodeOptions
from aliquot._node.start.web import WebOptions
from aliquot._wire import local
from aliquot._wire.addresses import join_address, resolve
from aliquot._wire.security import Security
from aliquot._wire.specs import NodeSpec

_NOT_OURS = "The address given as --node-ip-address or --host must be this machine's."

OnReady = Callable[[Agent, NodeSpec], None]  # Takes the process's agent, and the node as users know it.


class Plan(NamedTuple):
    options: NodeOptions = NodeOptions()
    head: str = ""  # The address to join. With none, this is the head.
    host: str = ""  # By default loopback for a head, and otherwise the address that leads to the head.
    port: int = 0
    guest: bool = False  # It serves one driver, and runs no work.
    web: WebOptions = WebOptions()
    owner: str | None = None  # As in `local.Role`. By default, the Slurm job.
    parent: int = 0  # A process that it ends with.
    journal: str = ""  # A head's folder, if not the usual one for its port.
    lease: float = DEFAULT_LEASE  # What a head grants its nodes.
    front: Mapping[str, Any] | None = None  # For the node of a head's machine: what to add to its NodeSpec.
    replaces: str = ""  # For a node that has lost its lease: its last id,
    rejoins_until: float = 0.0  # and when it gives up, by `heartbeat.now`.

    def role(self, kind: str, head: str) -> local.Role:
        return local.Role(kind, head, local.current_owner() if self.owner is None else self.owner)

    def as_file(self) -> int:
        """A descriptor from which another process, or this one after `exec`, can unpickle the plan."""
        fd = memfd_create("aliquot-plan")
        os.pwrite(fd, pickle.dumps(self), 0)
        return fd


def end_with(parent: int) -> None:
    """Have this process stopped, as by Ctrl-C, when that one ends."""
    loop, exited = asyncio.get_running_loop(), watch_exit(parent)

    def stop() -> None:
        loop.remove_reader(exited)
        signal.raise_signal(signal.SIGINT)

    loop.add_reader(exited, stop)


def stop_on_signals(stop: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    outlive_warning_signals()


def listen(asked: str, port: int, create_token: bool, facing: str = "") -> tuple[Neighbours, str, str]:
    """Also returns the host and the address by which others reach this agent."""
    bound = resolve(asked)[0]
    security = Security.from_environment(create=create_token)
    try:
        neighbours = Neighbours(bound, port, security)
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        fix = "Choose another --port, or run `aliquot stop`." if in_use else _NOT_OURS
        raise ValueError(
            f"Could not listen on {join_address(asked, port)}: {os.strerror(error.errno or 0)}. {fix}"
        ) from None
    host = bound
    if ipaddress.ip_address(bound).is_unspecified:
        host = facing if facing and _family(facing) == _family(bound) else _outward_address(bound)
    return neighbours, host, join_address(host, neighbours.listener.port)


def route_to(ip: str) -> str:
    with socket.socket(_family(ip), socket.SOCK_DGRAM) as route:
        try:
            route.connect((ip, 9))  # This only looks the route up; nothing is sent.
        except OSError as error:
            raise ConnectionError(
                f"Could not connect to {ip}: {error.strerror}. Check the address."
            ) from None
        return str(route.getsockname()[0])


def _outward_address(wildcard: str) -> str:
    """For an agent that listens on every interface: the first that other machines could reach."""
    import psutil

    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if name in up and entry.family == _family(wildcard):
                ip = ipaddress.ip_address(entry.address)
                if not (ip.is_loopback or ip.is_link_local):
                    return entry.address
    return "::1" if ":" in wildcard else "127.0.0.1"


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback
