"""The `ray` command, for launch scripts that were written for Ray."""

import click

from aliquot import __version__
from aliquot.cli._group import LazyGroup
from aliquot.cli._options import without_effect

_COMMANDS = {
    "debug": "aliquot.cli.debug:debug",
    "disable-usage-stats": "aliquot.cli.ray.nodes:disable_usage_stats",
    "health-check": "aliquot.cli.ray.status:health_check",
    "job": "aliquot.cli.job:job",
    "list": "aliquot.cli.ray.list:list_command",
    "start": "aliquot.cli.ray.nodes:start",
    "status": "aliquot.cli.ray.status:status",
    "stop": "aliquot.cli.ray.nodes:stop",
    "summary": "aliquot.cli.ray.list:summary",
    "timeline": "aliquot.cli.timeline:timeline",
}
_LAUNCHER = ("up", "down", "attach", "exec", "submit", "monitor", "dashboard", "rsync-up", "rsync-down")
_REFUSALS = {
    **dict.fromkeys(
        _LAUNCHER, "Machines come from Slurm, Kubernetes or `ray start`; see `aliquot autoscale`."
    ),
    "get": "Use `ray list` with --filter and --detail.",
    "logs": "Use `ray job logs` for a job, and `aliquot logs` for workers.",
    "memory": "Use `ray list objects`.",
    "stack": "Use `aliquot explain`, or py-spy on a pid from `ray list actors`.",
    "symmetric-run": "In a Slurm job, `aliquot run SCRIPT` spans the job's nodes.",
}


@click.group("ray", cls=LazyGroup, homes=_COMMANDS, refusals=_REFUSALS)
@click.version_option("2.61.0", message=f"ray, version %(version)s (aliquot {__version__})")
@without_effect("they concern Ray's own logger", "--logging-level --logging-format")
def main() -> None:
    """aliquot, answering to Ray's commands and flags."""
