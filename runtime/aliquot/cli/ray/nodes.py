"""`ray start` and `ray stop`."""

import socket
import time
from typing import Any

import click

from aliquot._wire.addresses import split_address
from aliquot.cli._head_options import head_options, note_unused_head_flags
from aliquot.cli._options import (
    PORT,
    JsonObject,
    YamlFile,
    node_options,
    note_no_effect,
    note_unused_dashboard_flags,
    ray_log_options,
    refused,
    without_effect,
)

_HEAD_PORT = 6379
_HEAD_WAIT_SECONDS = 60.0
_FORCED_GRACE_SECONDS = 2.0


def _labels(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, str]:
    text = (text or "").strip().strip('"')
    if text.startswith("{"):
        return JsonObject('{"zone": "a"}').convert(text, param, ctx)
    pairs = [pair.split("=") for pair in text.split(",") if pair]
    if any(len(pair) != 2 for pair in pairs):
        raise click.BadParameter(f"{text!r} is not of the form zone=a,rack=2.")
    return {key.strip(): value.strip() for key, value in pairs}


@click.command()
@click.option("--head", is_flag=True, help="Start a new cluster.")
@click.option("--address", metavar="HOST:PORT", help="Join the cluster whose head is there.")
@click.option("--node-ip-address", metavar="IP", help="The address to listen on.  [default: all, for a head]")
@click.option("--port", type=PORT, metavar="PORT", help=f"The head's port.  [default: {_HEAD_PORT}]")
@click.option("--node-manager-port", type=PORT, metavar="PORT", help="Another node's port.  [default: any]")
@click.option("--labels", metavar="KEY=VALUE,...", callback=_labels, help="Labels for selectors.")
@click.option("--labels-file", type=YamlFile(), help="More labels, in a YAML file.")
@node_options
@head_options
@without_effect(
    "a node has one port, and its workers have none",
    "--min-worker-port --max-worker-port --worker-port-list --object-manager-port --runtime-env-agent-port "
    "--dashboard-agent-listen-port --dashboard-agent-grpc-port",
)
@without_effect("there is no Ray Client server", "--ray-client-server-port")
@without_effect("there is no Redis", "--redis-username --redis-password --redis-shard-ports")
@without_effect("the object store is anonymous memory", "--plasma-directory")
@without_effect("there is no monitor process", "--include-log-monitor", "--no-monitor --no-redirect-output")
@without_effect("an object outlives the worker that made it", switches="--enable-object-reconstruction")
@without_effect("the debugger needs no port", switches="--ray-debugger-external")
@without_effect("aliquot collects no statistics", switches="--disable-usage-stats")
@ray_log_options
@refused("Run `aliquot autoscale` beside the head.", "--autoscaling-config")
@refused("For spilling, give --object-spilling-directory.", "--system-config")
@refused("Set up tracing in runtime_env's worker_process_setup_hook.", "--tracing-startup-hook")
@refused("The dashboard's links are relative, so a proxy needs no setting.", "--proxy-server-url")
@refused(
    "Start the node in a cgroup, or offer less with --num-cpus and --memory.",
    "--cgroup-path --system-reserved-cpu --system-reserved-memory",
    "--enable-resource-isolation",
)
def start(
    head: bool,
    address: str | None,
    node_ip_address: str | None,
    port: int | None,
    node_manager_port: int | None,
    labels_file: dict[str, str] | None,
    block: bool,
    **flags: Any,
) -> None:
    """Start this machine's node: a cluster's head, or a node that joins one."""
    from aliquot.cli._starting import make_plan, run_agent

    if head == bool(address):
        raise click.UsageError("Give --head to start a cluster, or --address HOST:PORT to join one.")
    note_unused_dashboard_flags(flags, head)
    note_unused_head_flags(head)
    flags["labels"] = {**(labels_file or {}), **flags["labels"]}
    flags["metrics_export_port"] = flags["metrics_export_port"] or 0  # As on Ray, every node has one.
    if address:
        note_no_effect(["--port"] * (port is not None), "it is the head's, and --address names that")
        address = _find_head(address)
        plan = make_plan(address=address, host=node_ip_address, port=node_manager_port or 0, **flags)
        _wait_for_head(address)
    else:
        note_no_effect(["--node-manager-port"] * bool(node_manager_port), "a head has only --port")
        port = _HEAD_PORT if port is None else port
        plan = make_plan(address=None, host=node_ip_address or "0.0.0.0", port=port, **flags)
    run_agent(plan, block, "ray")


def _find_head(address: str) -> str:
    from aliquot._wire import local

    try:
        if address == "auto" and (role := local.role_of(local.find_one())):
            return role.head
        split_address(address)
    except (ConnectionError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    return address


def _wait_for_head(address: str) -> None:
    """Scripts start all their nodes at once. If the head never comes, the attempt to join says why."""
    deadline, has_said = time.monotonic() + _HEAD_WAIT_SECONDS, False
    while time.monotonic() < deadline:
        try:
            return socket.create_connection(split_address(address), timeout=5).close()
        except OSError as error:
            if not has_said:
                click.echo(f"Waiting for the head at {address}: {error.strerror or error}.", err=True)
            has_said = True
            time.sleep(0.2)


@click.command()
@click.option("--force", "-f", is_flag=True, help=f"Kill a node after {_FORCED_GRACE_SECONDS:g} seconds.")
@click.option("--grace-period", "-g", type=click.FloatRange(min=0), default=16, help="Or after this many.")
@ray_log_options
def stop(force: bool, grace_period: float) -> None:
    """Stop the nodes that you started on this machine with aliquot. Ray's own are left alone."""
    from aliquot.cli.stop import stop_agents

    stop_agents(None, min(grace_period, _FORCED_GRACE_SECONDS) if force else grace_period)


@click.command()
def disable_usage_stats() -> None:
    """Do nothing, as there are none."""
    click.echo("aliquot collects no usage statistics.")
