"""A group of commands that imports only the one that is run."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import click


class LazyGroup(click.Group):
    """`homes` gives each command's "module:attribute". `refusals` says why some others are not commands."""

    def __init__(self, *args: Any, homes: Mapping[str, str], refusals: Mapping[str, str] = {}, **rest: Any):
        super().__init__(*args, context_settings={"help_option_names": ["-h", "--help"]}, **rest)
        self._homes, self._refusals = homes, refusals

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._homes)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._homes:
            return None
        module, _, attribute = self._homes[cmd_name].partition(":")
        return getattr(import_module(module), attribute)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name in self._refusals:
            ctx.fail(f"aliquot does not support `{ctx.command_path} {name}`. {self._refusals[name]}")
        if name not in self._homes and not name.startswith("-") and not ctx.resilient_parsing:
            from aliquot._spelling import hint

            fix = f"To run it: aliquot run {name}" if name.endswith(".py") else hint(name, self._homes)
            ctx.fail(f"There is no command {name!r}. {fix}")
        return super().resolve_command(ctx, args)
