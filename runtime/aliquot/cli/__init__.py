"""The `aliquot` command."""

import click

from aliquot.cli._group import LazyGroup

_COMMANDS = {
    "alias": "aliquot.cli.alias:alias",
    "autoscale": "aliquot.cli.autoscale:autoscale",
    "dashboard": "aliquot.cli.dashboard:dashboard",
    "debug": "aliquot.cli.debug:debug",
    "drain": "aliquot.cli.drain:drain",
    "explain": "aliquot.cli.explain:explain",
    "job": "aliquot.cli.job:job",
    "list": "aliquot.cli.list:list_command",
    "logs": "aliquot.cli.logs:logs",
    "run": "aliquot.cli.run:run",
    "start": "aliquot.cli.start:start",
    "status": "aliquot.cli.status:status",
    "stop": "aliquot.cli.stop:stop",
    "stubs": "aliquot.cli.stubs:stubs",
    "timeline": "aliquot.cli.timeline:timeline",
}


@click.group(cls=LazyGroup, homes=_COMMANDS)
@click.version_option(package_name="aliquot", prog_name="aliquot")
def main() -> None:
    """Run Python functions and actors on exact shares of CPUs and GPUs."""
