"""Kinds of flag that several commands take."""

import json
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

PORT = click.IntRange(0, 65535)


class JsonObject(click.ParamType):
    name = "json"

    def __init__(self, example: str) -> None:
        self._example = example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, Any]:
        try:
            parsed, cause = json.loads(value), ""
        except ValueError as error:
            parsed, cause = None, f" ({error})"
        if not isinstance(parsed, dict):
            fix = f"Write it like '{self._example}', in single quotes."
            self.fail(f"{value!r} is not a JSON object{cause}. {fix}", param, ctx)
        return parsed


class YamlFile(click.ParamType):
    """A file that holds a mapping. JSON is YAML too."""

    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, Any]:
        import yaml

        try:
            with open(value, "rb") as file:
                parsed = yaml.safe_load(file)
        except (OSError, yaml.YAMLError) as error:
            self.fail(f"{value} cannot be read: {getattr(error, 'strerror', error)}", param, ctx)
        if not isinstance(parsed, dict | None):
            self.fail(f"{value} must hold lines of the form `key: value`.", param, ctx)
        return parsed or {}


def options(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several options as one decorator."""

    def add_all(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add_all


def without_effect(reason: str, valued: str = "", switches: str = "") -> Callable[[Command], Command]:
    """Flags of Ray's that cannot matter here. Those that are given are named on stderr, in one line."""

    def remember(ctx: click.Context, param: click.Parameter, value: object) -> None:
        if ctx.get_parameter_source(str(param.name)) is click.core.ParameterSource.COMMANDLINE:
            ctx.meta.setdefault(reason, []).append(param.opts[0])

    def decorate(command: Any) -> Any:
        @wraps(command)
        def noting(*args: Any, **kwargs: Any) -> Any:
            note_no_effect(click.get_current_context().meta.pop(reason, []), reason)
            return command(*args, **kwargs)

        return options(*_hidden(valued, switches, remember))(noting)

    return decorate


def refused(instead: str, valued: str = "", switches: str = "") -> Callable[[Command], Command]:
    """Flags of Ray's that would change something which aliquot cannot do."""

    def refuse(ctx: click.Context, param: click.Parameter, value: object) -> None:
        if value and value != "{}":
            ctx.fail(f"aliquot does not support {param.opts[0]}. {instead}")

    return options(*_hidden(valued, switches, refuse))


def note_no_effect(flags: list[str], reason: str) -> None:
    if flags:
        click.echo(
            f"Note: {', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect: {reason}.", err=True
        )


def _hidden(valued: str, switches: str, callback: Callable[..., None]) -> list[Callable[[Any], Any]]:
    """A flag's other spellings follow it after a comma."""
    return [
        click.option(*flag.split(","), is_flag=is_switch, hidden=True, expose_value=False, callback=callback)
        for flags, is_switch in ((valued, False), (switches, True))
        for flag in flags.split()
    ]


ray_log_options = without_effect("there is one style of output", "--log-style --log-color", "--verbose,-v")

node_options = options(
    click.option("--num-cpus", type=float, help="[default: the machine's]"),
    click.option("--num-gpus", type=int, help="[default: the machine's]"),
    click.option(
        "--gpu-memory",
        metavar="SIZE[,SIZE...]",
        callback=lambda context, option, sizes: None if sizes is None else sizes.split(","),
        help="The size of each GPU, such as 24GiB.  [default: the machine's]",
    ),
    click.option("--memory", type=float, metavar="BYTES", help="What `memory=` requests share."),
    click.option("--object-store-memory", type=float, metavar="BYTES", help="[default: 30% of memory]"),
    click.option("--object-spilling-directory", metavar="PATH", help="[default: the temporary folder]"),
    click.option("--resources", type=JsonObject('{"licence": 2}'), help="Custom resources."),
    click.option("--node-name", metavar="NAME", help="What listings call this node."),
    click.option("--temp-dir", metavar="PATH", help="Where logs go, and objects spill by default."),
    click.option(
        "--include-dashboard", type=bool, help="Serve the dashboard and take jobs.  [default: true]"
    ),
    click.option("--dashboard-host", metavar="HOST", help="[default: 127.0.0.1]"),
    click.option("--dashboard-port", type=PORT, metavar="PORT", help="[default: 8265 if it is free]"),
    click.option("--metrics-export-port", type=PORT, metavar="PORT", help="Serve Prometheus metrics there."),
    click.option("--block", is_flag=True, help="Stay in the foreground."),
)


def note_unused_dashboard_flags(flags: dict[str, Any], is_head: bool) -> None:
    if not is_head or flags["include_dashboard"] is False:
        names = ["dashboard_host", "dashboard_port"] + ["include_dashboard"] * bool(
            flags["include_dashboard"]
        )
        given = [f"--{name.replace('_', '-')}" for name in names if flags[name] is not None]
        note_no_effect(given, "the dashboard is off" if is_head else "only a head serves the dashboard")
