"""`aliquot stop`: end the agents that `start` began on this machine."""

import os
import signal
import time
from contextlib import suppress

import click
import psutil

from aliquot._node.machine import linux
from aliquot._wire import local

_STOP_SECONDS = 10.0


@click.command()
@click.option("--address", metavar="HOST:PORT", help="Only the agents of the cluster whose head is there.")
def stop(address: str | None) -> None:
    """Stop the agents that you started on this machine, and their workers.

    This ends their work at once. To move it to other nodes first, use `aliquot drain`. Runtimes that
    programs started for themselves with init() are left alone.
    """
    stop_agents(address, _STOP_SECONDS)


def stop_agents(address: str | None, grace_seconds: float) -> None:
    """Return once they and their processes are gone. An agent that outlasts the grace period is killed."""
    agents = _find_agents(address)
    count = sum(kind != "front" for kind in agents.values())  # A front is a part of its head.
    descendants = []
    for agent in agents:
        with suppress(psutil.NoSuchProcess):
            descendants += [child for child in agent.children(recursive=True) if child.pid != os.getpid()]
    for number, seconds in ((signal.SIGINT, grace_seconds), (signal.SIGKILL, _STOP_SECONDS)):
        for agent in filter(_is_running, agents):
            with suppress(psutil.NoSuchProcess):
                agent.send_signal(number)
        _wait_for(list(agents), seconds)
    _wait_for(descendants, _STOP_SECONDS)  # A script may start the next cluster on the same GPUs and ports.
    if agents:
        click.echo(f"Stopped {max(count, 1)} agent{'s' * (count > 1)}.")
    elif address and (heads := {role.head for role in map(local.role_of, local.find_started()) if role}):
        raise click.ClickException(
            f"No agent of yours here has its head at {address}. Give one of: {', '.join(sorted(heads))}."
        )
    else:
        click.echo("No agent of yours is running here.")


def _find_agents(head: str | None) -> dict[psutil.Process, str]:
    """Each one's process, and the kind of its role."""
    try:
        addresses = local.find_started(head)
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from None
    agents = {}
    for address in addresses:
        role = local.role_of(address)
        if not head and role and local.is_of_another_job(role.owner):
            continue
        with suppress(ConnectionError, psutil.NoSuchProcess), local.connect(address) as sock:
            if pid := local.peer_pid(sock):  # From the kernel, so never a stale pid or another user's.
                agents[psutil.Process(pid)] = role.kind if role else ""
    return agents


def _wait_for(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_running(process: psutil.Process) -> bool:
    return process.is_running() and linux.is_running(process.pid)
