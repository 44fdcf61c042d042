"""What `aliquot start` and `ray start` have in common: they run an agent, here or in the background."""

from __future__ import annotations

import ipaddress
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click
import uvloop

from aliquot._api.startup_options import node_options, web_options
from aliquot._node.agent.agent import Agent
from aliquot._node.machine.resources import NodeOptions
from aliquot._node.start.first_process import go_on_as_child_if_first
from aliquot._node.start.logs import log_to_file
from aliquot._node.start.networked import serve
from aliquot._node.start.plan import Plan
from aliquot._node.start.web import WebOptions
from aliquot._ray import for_commands
from aliquot._wire.addresses import DEFAULT_HTTP_PORT
from aliquot._wire.security import Security
from aliquot._wire.specs import NodeSpec


def make_plan(
    *,
    address: str | None,
    host: str | None,
    port: int,
    include_dashboard: bool | None = None,
    dashboard_host: str | None = None,
    dashboard_port: int | None = None,
    metrics_export_port: int | None = None,
    temp_dir: str | None = None,
    journal: str | None = None,
    node_lease: float | None = None,
    **offered: Any,
) -> Plan:
    """With no `address`, the plan is for a head."""
    has_dashboard = not address and include_dashboard is not False
    folder = temp_dir and os.path.abspath(temp_dir)
    offered["object_spilling_directory"] = offered.get("object_spilling_directory") or folder
    try:
        options = NodeOptions(**node_options(**offered))
        web = web_options(has_dashboard, dashboard_host, dashboard_port, metrics_export_port)
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    for_jobs = WebOptions(**web, log_folder=folder, environ=for_commands(os.environ))
    plan = Plan(options, address or "", host or "", port, web=for_jobs)
    return plan._replace(journal=os.path.abspath(journal) if journal else "", lease=node_lease or plan.lease)


def run_agent(plan: Plan, block: bool, command: str) -> NoReturn:
    """`command` is "aliquot" or "ray", as the user wrote it."""
    go_on_as_child_if_first()
    on_ready = (lambda: None) if block else _go_to_background(plan.web.log_folder)

    def announce(agent: Agent, spec: NodeSpec) -> None:
        for warning in agent.inventory.warnings:
            click.echo(f"Warning: {warning}", err=True)
        joined = f"This node has joined the cluster at {plan.head}."
        click.echo(joined if plan.head else _invitation(spec, plan, command))
        on_ready()

    async def serve_and_exit() -> None:
        if trouble := await serve(plan, announce):
            subject = f"this node left the cluster at {plan.head}" if plan.head else "the head failed"
            click.echo(f"Error: {subject}: {trouble.rstrip('.')}.", err=True)
        os._exit(bool(trouble))  # Not waiting for threads that are busy with the disk.

    try:
        uvloop.run(serve_and_exit())
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from None
    raise AssertionError("unreachable")


def _invitation(spec: NodeSpec, plan: Plan, command: str) -> str:
    security, address, url = Security.from_environment(), spec.address, spec.dashboard_url
    lines = [
        f"The head is running at {address}. Its token is in {security.source}.",
        f"  Add a node:  {command} start --address {address}",
        f'  Use it:      {command}.init(address="auto")',
    ]
    if url:
        lines.append(f"  Run a job:   {command} job submit --address {url} -- python train.py")
        lines.append(f"  Watch it:    {url}/#{security.view_token}")
    lines.append(f"  End it:      {command} stop")
    if url and plan.web.dashboard_port is None and not url.endswith(f":{DEFAULT_HTTP_PORT}"):
        lines.append(f"Port {DEFAULT_HTTP_PORT} was taken, so jobs and the dashboard use the one above.")
    if ipaddress.ip_address(spec.host).is_loopback:  # As Debian makes a machine's own name.
        flag = "--node-ip-address" if command == "ray" else "--host"
        lines.append(
            f"No other machine can reach that address. For them, give {flag} this machine's IP address."
        )
    return "\n".join(lines)


def _go_to_background(log_folder: str | None) -> Callable[[], None]:
    """Return in a child. The parent exits when the child calls the result, or fails if it never does."""
    waiting, ready = os.pipe()
    if child := os.fork():
        os.close(ready)
        try:
            started = os.read(waiting, 1)
        except KeyboardInterrupt:
            os.kill(child, signal.SIGKILL)
            raise
        if not started:
            os.waitpid(child, 0)  # It is still printing why.
        sys.exit(not started)
    os.close(waiting)
    os.setsid()

    def detach() -> None:
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        log_to_file(log_folder)
        os.write(ready, b"1")
        os.close(nothing)
        os.close(ready)

    return detach
