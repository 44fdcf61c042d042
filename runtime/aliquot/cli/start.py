"""`aliquot start` and `aliquot stop`: the agents of a cluster that outlives its programs."""

from __future__ import annotations

import ipaddress
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from aliquot._wire import local
from aliquot._wire.addresses import DEFAULT_PORT

if TYPE_CHECKING:
    from aliquot._node.agent.agent import Agent
    from aliquot._node.start.networked import Plan

_STOP_SECONDS = 10.0


def _json_object(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        value = None if text is None else json.loads(text)
    except ValueError:
        value = text
    if text is not None and not isinstance(value, dict):
        example = '{"zone": "a"}' if param.name == "labels" else '{"licence": 2}'
        raise click.BadParameter(
            f"{text!r} is not a JSON object. Write it like '{example}', in single quotes."
        )
    return value


@click.command()
@click.option("--head", is_flag=True, help="Start a new cluster.")
@click.option("--address", metavar="HOST:PORT", help="Join the cluster whose head is there.")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1, or the one facing the head]")
@click.option("--port", type=click.IntRange(0, 65535), help=f"[default: {DEFAULT_PORT} for a head, or any]")
@click.option("--block", is_flag=True, help="Stay in the foreground.")
@click.option("--num-cpus", type=float, help="[default: the machine's]")
@click.option("--num-gpus", type=int, help="[default: the machine's]")
@click.option("--memory", type=float, metavar="BYTES", help="What `memory=` requests share.")
@click.option("--object-store-memory", type=float, metavar="BYTES", help="[default: 30% of memory]")
@click.option("--object-spilling-directory", metavar="PATH", help="[default: the temporary folder]")
@click.option("--resources", metavar="JSON", callback=_json_object, help="Custom resources.")
@click.option("--labels", metavar="JSON", callback=_json_object, help="Labels for selectors.")
def start(
    head: bool, address: str | None, host: str | None, port: int | None, block: bool, **offered: Any
) -> None:
    """Start this machine's agent: a cluster's head, or a node of it."""
    from aliquot._api.lifecycle import node_options
    from aliquot._node.machine.resources import NodeOptions
    from aliquot._node.start.networked import Plan

    if head == bool(address):
        raise click.UsageError("Give --head to start a cluster, or --address HOST:PORT to join one.")
    try:
        options = NodeOptions(**node_options(**offered))
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    plan = Plan(options, address or "", host or "", (DEFAULT_PORT if head else 0) if port is None else port)
    _run(plan, (lambda: None) if block else _go_to_background())


def _run(plan: Plan, on_ready: Callable[[], None]) -> NoReturn:
    import uvloop

    from aliquot._node.start.networked import serve

    def announce(agent: Agent) -> None:
        for warning in agent.inventory.warnings:
            click.echo(f"Warning: {warning}", err=True)
        click.echo(f"This node has joined the cluster at {plan.head}." if plan.head else _invitation(agent))
        on_ready()

    async def serve_and_exit() -> None:
        if trouble := await serve(plan, announce):
            click.echo(f"Error: this node left the cluster at {plan.head}: {trouble}.", err=True)
        os._exit(bool(trouble))  # Not waiting for threads that are busy with the disk.

    try:
        uvloop.run(serve_and_exit())
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from None
    raise AssertionError("unreachable")


def _invitation(agent: Agent) -> str:
    from aliquot._wire.security import Security

    token = Security.from_environment().source
    reach = ""
    if ipaddress.ip_address(agent.spec.host).is_loopback:  # As Debian makes a machine's own name.
        reach = "\nNo other machine can reach that address. For them, give --host this machine's IP address."
    return (
        f"The head is running at {agent.spec.address}. Its token is in {token}.\n"
        f"  Add a node:  aliquot start --address {agent.spec.address}\n"
        f'  Use it:      aliquot.init(address="auto")\n'
        f"  End it:      aliquot stop{reach}"
    )


def _go_to_background() -> Callable[[], None]:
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
        nothing, log = os.open(os.devnull, os.O_RDONLY), _open_log()
        for source, target in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(source, target)
        os.write(ready, b"1")
        for fd in (nothing, log, ready):
            os.close(fd)

    return detach


def _open_log() -> int:
    try:
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "aliquot")
        folder.mkdir(parents=True, exist_ok=True)
        return os.open(folder / "agents.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except (OSError, RuntimeError):
        return os.open(os.devnull, os.O_WRONLY)


@click.command()
@click.option("--address", metavar="HOST:PORT", help="Only the agents of the cluster whose head is there.")
def stop(address: str | None) -> None:
    """Stop the agents that you started on this machine, and their workers.

    Runtimes that programs started for themselves with init() are left alone.
    """
    import psutil

    try:
        agents = local.find_started(address)
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from None
    processes = []
    for agent in agents:
        with suppress(ConnectionError, psutil.NoSuchProcess), local.connect(agent) as sock:
            if pid := local.peer_pid(sock):  # From the kernel, so never a stale pid or another user's.
                processes.append(psutil.Process(pid))
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        for process in filter(_is_running, processes):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
        deadline = time.monotonic() + _STOP_SECONDS
        while any(map(_is_running, processes)) and time.monotonic() < deadline:
            time.sleep(0.02)
    count = len(processes)
    if count:
        click.echo(f"Stopped {count} agent{'s' * (count != 1)}.")
    elif address and (heads := {role.head for role in map(local.role_of, local.find_started()) if role}):
        raise click.ClickException(
            f"No agent of yours here has its head at {address}. Give one of: {', '.join(sorted(heads))}."
        )
    else:
        click.echo("No agent of yours is running here.")


def _is_running(process: Any) -> bool:
    from aliquot._node.machine import linux

    return process.is_running() and linux.is_running(process.pid)
