"""`aliquot run`: Python, with `import ray` giving aliquot."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click

from aliquot._ray import with_alias

_PR_SET_PDEATHSIG = 1
_HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument(
    "arguments", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]... | -m MODULE [ARGS]..."
)
def run(arguments: tuple[str, ...]) -> None:
    """Run a program written for Ray, unchanged.

    This is `python` with the same arguments, except that `import ray` gives aliquot in the program,
    its workers and their child processes. In a Slurm job, the runtime spans the job's nodes.
    """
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
        raise click.UsageError("Name a program: `aliquot run script.py` or `aliquot run -m module`.")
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
    prctl = ctypes.CDLL(None).prctl
    program: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if number != signal.SIGINT:  # Ctrl-C reaches the program by itself.
            (program.send_signal if program else early.append)(number)

    before = {number: signal.signal(number, forward) for number in _HANDLED}
    try:
        program = subprocess.Popen(
            command, env=environ, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        )
        for number in early:
            program.send_signal(number)
        return program.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _exit_with(status: int) -> NoReturn:
    sys.exit(status if status >= 0 else 128 - status)  # A signal's number, as a shell reports it.
