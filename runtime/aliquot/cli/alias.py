"""`aliquot alias`: make `ray` stand for aliquot in one Python environment, until that is undone."""

import shlex
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from aliquot._ray import COMMAND_FOLDER, PACKAGE_FOLDER

_MARK = "# Written by `aliquot alias install`. To undo that, run `aliquot alias remove`."


class _Files:
    """What the alias adds to the running environment. Ray's package is never touched."""

    def __init__(self) -> None:
        self.path_file = Path(sysconfig.get_path("purelib"), "aliquot-ray-alias.pth")
        self.command = Path(sysconfig.get_path("scripts"), "ray")
        self.rays_command = self.command.with_name("ray.before-aliquot")

    def command_is_ours(self) -> bool:
        return self.command.is_file() and _MARK.encode() in self.command.read_bytes()


@click.group()
def alias() -> None:
    """Make `import ray` and the `ray` command aliquot's in this whole environment, or undo that.

    Then nothing needs `aliquot run`, so it also holds for commands that ssh or srun start.
    """


@alias.command()
def install() -> None:
    """Put aliquot in Ray's place. An installed Ray stays, hidden."""
    files = _Files()
    with _writing():
        # A line that is only a path would put the folder after site-packages, and so after Ray.
        files.path_file.write_text(f"{_MARK}\nimport sys; sys.path.insert(0, {PACKAGE_FOLDER!a})\n")
        if files.command.exists() and not files.command_is_ours():
            files.command.replace(files.rays_command)
        python, command = shlex.quote(sys.executable), shlex.quote(f"{COMMAND_FOLDER}/ray")
        files.command.write_text(f'#!/bin/sh\n{_MARK}\nALIQUOT_PYTHON={python} exec {command} "$@"\n')
        files.command.chmod(0o755)
    click.echo(f"In {sys.prefix}, `ray` is now aliquot. To undo this: aliquot alias remove")


@alias.command()
def remove() -> None:
    """Undo `install`, and bring back Ray's own command if there was one."""
    files = _Files()
    with _writing():
        files.path_file.unlink(missing_ok=True)
        if files.command_is_ours():
            files.command.unlink()
            if files.rays_command.exists():
                files.rays_command.replace(files.command)
        files.rays_command.unlink(missing_ok=True)  # Ray was installed again since, with a newer command.
    click.echo(f"In {sys.prefix}, `ray` is aliquot only under `aliquot run`.")


@alias.command()
def status() -> None:
    """Say whether the alias is installed. The exit status is 0 if it is, and 1 if not."""
    files = _Files()
    if not files.path_file.exists():
        click.echo(f"The alias is not installed in {sys.prefix}.")
        sys.exit(1)
    if not files.command_is_ours():
        raise click.ClickException(
            f"{files.command} was replaced or removed, as installing Ray does. Run: aliquot alias install"
        )
    click.echo(f"The alias is installed in {sys.prefix}.")


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise click.ClickException(
            f"{error.filename} cannot be changed: {error.strerror}. Use an environment of your own, "
            f"or start commands with `aliquot run --`."
        ) from None
