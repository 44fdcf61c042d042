"""The `aliquot` command."""

from importlib import import_module

import click

# A command's name, and its "module:attribute". A module is imported only when its command is asked for.
_COMMANDS = {
    "autoscale": "aliquot.cli.autoscale:autoscale",
    "dashboard": "aliquot.cli.dashboard:dashboard",
    "explain": "aliquot.cli.explain:explain",
    "list": "aliquot.cli.list:list_command",
    "logs": "aliquot.cli.logs:logs",
    "run": "aliquot.cli.run:run",
    "start": "aliquot.cli.start:start",
    "status": "aliquot.cli.status:status",
    "stop": "aliquot.cli.start:stop",
    "timeline": "aliquot.cli.timeline:timeline",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _, attribute = _COMMANDS[cmd_name].partition(":")
        return getattr(import_module(module), attribute)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from aliquot._spelling import hint

            fix = f"To run it: aliquot run {args[0]}" if args[0].endswith(".py") else hint(args[0], _COMMANDS)
            ctx.fail(f"There is no command {args[0]!r}. {fix}")
        return super().resolve_command(ctx, args)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="aliquot", prog_name="aliquot")
def main() -> None:
    """Run Python functions and actors on exact shares of CPUs and GPUs."""
