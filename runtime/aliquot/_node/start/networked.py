"""An agent with a TCP port: a head that stays, a node that joins one, or a remote driver's own."""

from __future__ import annotations

import asyncio
import errno
import gc
import ipaddress
import json
import os
import signal
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import uvloop

from aliquot._node.agent.agent import Agent
from aliquot._node.cluster.head import Head
from aliquot._node.cluster.members import Members
from aliquot._node.cluster.neighbours import Neighbours
from aliquot._node.cluster.uplink import Uplink
from aliquot._node.machine.exits import watch_exit
from aliquot._node.machine.resources import NodeOptions, survey
from aliquot._node.start.web import WebOptions, WebPorts
from aliquot._wire import local
from aliquot._wire.addresses import join_address, resolve, split_address
from aliquot._wire.security import Security

_NOT_OURS = "The address given as --node-ip-address or --host must be this machine's."


class Plan(NamedTuple):
    options: NodeOptions = NodeOptions()
    head: str = ""  # The address to join. With none, this is the head.
    host: str = ""  # By default loopback for a head, and otherwise the address that leads to the head.
    port: int = 0
    guest: bool = False  # It serves one driver, and runs no work.
    web: WebOptions = WebOptions()
    owner: str | None = None  # As in `local.Role`. By default, the Slurm job.


async def serve(plan: Plan, on_ready: Callable[[Agent], None]) -> str:
    """Run until stopped, and return why if that was not asked for. Bad settings raise before `on_ready`."""
    return await (_serve_node if plan.head else _serve_head)(plan, on_ready)


def serve_for_parent(
    options: Mapping[str, Any], web: Mapping[str, Any], head: str, host: str, port: int, parent: int
) -> None:
    """A node of `cluster_utils.Cluster`: it reports in one line of JSON, and ends with `parent`."""

    def report(agent: Agent) -> None:
        asyncio.get_running_loop().add_reader(parent_exit, agent.finished.set)
        print(json.dumps(agent.spec._asdict()), flush=True)

    parent_exit = watch_exit(parent)
    if os.getppid() != parent:
        return
    try:
        plan = Plan(NodeOptions(**options), head, host, port, web=WebOptions(**web), owner=local.TEST_OWNER)
        uvloop.run(serve(plan, report))
    except (ValueError, OSError) as error:
        print(json.dumps({"error": str(error)}))


async def _serve_head(plan: Plan, on_ready: Callable[[Agent], None]) -> str:
    neighbours, host, address = _listen(plan.host or "127.0.0.1", plan.port, create_token=True)
    head, offer = Head(), survey(plan.options, host, address, head=True)
    ports = WebPorts(plan.web, neighbours.security, host)
    offer = offer._replace(spec=ports.describe(offer.spec))
    uplink = partial(head.submit, offer.spec.id)
    agent = Agent(offer, plan.options.spill_directory, uplink, _role("head", address, plan))
    neighbours.serve(agent, address)
    members = Members(head, neighbours)
    head.add_node(offer.spec, agent.deliver)
    _begin(agent, on_ready)
    running = asyncio.create_task(agent.run())
    with ports.serving(agent.address, offer.spec.id):
        await agent.finished.wait()
    neighbours.listener.close()
    await members.dismiss_all()
    await running
    return head.failure or ""


async def _serve_node(plan: Plan, on_ready: Callable[[Agent], None]) -> str:
    head_host, head_port = split_address(_as_the_head_puts_it(plan.head))
    head_ip = resolve(head_host)[0]
    facing = _route_to(head_ip)
    neighbours, host, address = _listen(plan.host or facing, plan.port, create_token=False, facing=facing)
    if _is_loopback(host) and not _is_loopback(head_ip):
        raise ValueError(
            f"No other machine can reach {host}. Leave --host out, or give this machine's address."
        )
    offer = survey(plan.options, host, address, head=False)
    if plan.guest:
        offer = offer._replace(spec=offer.spec._replace(amounts={}, guest=True))
    ports = WebPorts(plan.web, neighbours.security, host)
    offer = offer._replace(spec=ports.describe(offer.spec))
    uplink = Uplink(join_address(head_ip, head_port), neighbours.security)
    role = _role("guest" if plan.guest else "node", uplink.address, plan)
    agent = Agent(offer, plan.options.spill_directory, uplink.send, role)
    neighbours.serve(agent, uplink.address)
    await uplink.join(agent)
    _begin(agent, on_ready)
    with ports.serving(agent.address, offer.spec.id):
        await agent.run()
    await uplink.leave()  # The port stays open to the end: the head takes a closed one for a dead agent.
    return uplink.trouble


def _role(kind: str, head: str, plan: Plan) -> local.Role:
    return local.Role(kind, head, local.current_owner() if plan.owner is None else plan.owner)


def _as_the_head_puts_it(address: str) -> str:
    """A node that joined a head on every interface by way of loopback would be out of the others' reach."""
    roles = map(local.role_of, local.find_started(address))
    return next((role.head for role in roles if role and role.kind == "head"), address)


def _begin(agent: Agent, on_ready: Callable[[Agent], None]) -> None:
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, agent.finished.set)
    # Slurm warns a job of its time limit with these, and the job needs its nodes to save its state.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        loop.add_signal_handler(number, lambda: None)  # Workers would inherit SIG_IGN.
    gc.freeze()
    on_ready(agent)


def _listen(asked: str, port: int, create_token: bool, facing: str = "") -> tuple[Neighbours, str, str]:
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


def _route_to(ip: str) -> str:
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


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback
