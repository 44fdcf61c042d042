"""`aliquot run`: a Python program or any command, in which `ray` is aliquot."""

import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import click

from aliquot._ray import TUNE_VARIABLE, for_commands, with_alias

_HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _RawCommand(click.Command):
    """The arguments belong to the program, and click would swallow a leading `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = 2 if args[:1] == ["--tune"] else int(bool(args) and args[0].startswith("--tune="))
        return super().parse_args(ctx, [*args[:own], "--", *args[own:]] if args[own:][:1] == ["--"] else args)


@click.command(
    cls=_RawCommand, context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
@click.option(
    "--tune",
    type=click.Choice(["aliquot", "ray"]),
    help="Whose Tune `ray.tune` is. By default aliquot's, unless the program also imports Train or RLlib.",
)
@click.argument(
    "arguments", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT | -m MODULE | -- COMMAND) [ARGS]..."
)
def run(tune: str | None, arguments: tuple[str, ...]) -> None:
    """Run a program or a launch script written for Ray, unchanged.

    `aliquot run SCRIPT` is `python SCRIPT`, and `aliquot run -- COMMAND` runs any command, such as
    `bash train.sh`. In both, and in all their child processes, `import ray` and the `ray` command are
    aliquot's. In a Slurm job, a Python program's runtime spans the job's nodes.
    """
    if tune is not None:
        os.environ[TUNE_VARIABLE] = tune
    if arguments[:1] == ("--",):
        arguments = arguments[1:]
        if arguments and not _is_for_python(arguments[0]):
            _run_command(arguments)
    _run_python(arguments)


def _is_for_python(word: str) -> bool:
    """Whether the first word is an option, or a script that could not be run as a command."""
    if word.startswith("-"):
        return True
    if _is_command(word):
        with suppress(OSError), open(word, "rb") as file:  # Some file systems mark every file executable.
            return word.endswith(".py") and file.read(2) != b"#!"
        return False
    return os.path.exists(word) and not word.endswith(".sh")


def _is_command(word: str) -> bool:
    import shutil

    return shutil.which(word) is not None


def _run_command(command: Sequence[str]) -> NoReturn:
    """A launch script builds its own cluster, so Slurm's nodes are left to it."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), for_commands(os.environ))
    except OSError as error:
        fix = f" Try: aliquot run -- bash {command[0]}" if os.path.isfile(command[0]) else ""
        click.echo(f"Error: {command[0]} cannot be run: {error.strerror}.{fix}", err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell reports it.


def _run_python(arguments: Sequence[str]) -> NoReturn:
    _check(arguments)
    command = [sys.executable, *_own_interpreter_options(), *arguments]
    environ = with_alias(os.environ)
    if "SLURM_JOB_ID" in environ:
        from aliquot.autoscaler.slurm_allocation import span_allocation

        with span_allocation() as variables:
            status = _supervise(command, {**environ, **variables}) if variables else None
        if status is not None:
            _exit_with(status)
    os.execve(sys.executable, command, environ)


def _check(arguments: Sequence[str]) -> None:
    if not arguments:
        raise click.UsageError("Name a program: `aliquot run script.py` or `aliquot run -- bash train.sh`.")
    first = arguments[0]
    is_unknown = not first.startswith("-") and not os.path.exists(first)
    if first.endswith(".sh") or (is_unknown and _is_command(first)):
        shell = "bash " * first.endswith(".sh")
        raise click.UsageError(f"{first} is no Python script. Write: aliquot run -- {shell}{first} ...")
    for argument in arguments:
        if re.match(r"-[bBdiOPqsSuvx]*[EI]", argument):
            raise click.UsageError(
                f"With {argument}, Python ignores PYTHONPATH, through which `ray` is aliquot. Leave it out."
            )
        if not re.fullmatch(r"-[bBdiOPqsSuvx]+", argument):
            return


def _own_interpreter_options() -> list[str]:
    """What `python -u -O -m aliquot run` meant for the program."""
    options = ["-O"] * sys.flags.optimize + [f"-W{option}" for option in sys.warnoptions]
    options += [
        f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()
    ]
    if getattr(sys.stdout, "write_through", False):
        options.append("-u")
    if sys.flags.dont_write_bytecode:
        options.append("-B")
    return options


def _supervise(command: list[str], environ: Mapping[str, str]) -> int:
    """Run the program as a child, for when something must be undone after it, and return its status."""
    import subprocess

    from aliquot._node.machine.linux import die_with_parent

    program: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if number != signal.SIGINT:  # Ctrl-C reaches the program by itself.
            (program.send_signal if program else early.append)(number)

    before = {number: signal.signal(number, forward) for number in _HANDLED}
    try:
        program = subprocess.Popen(command, env=environ, preexec_fn=die_with_parent)
        for number in early:
            program.send_signal(number)
        return program.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _exit_with(status: int) -> NoReturn:
    sys.exit(status if status >= 0 else 128 - status)  # A signal's number, as a shell reports it.
