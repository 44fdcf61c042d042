"""`aliquot stubs`: what pyright needs to check calls to actors."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

import click

from aliquot._typing.stubs import PLACE, method_names, stub_for
from aliquot._wording import counted


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--stub-path",
    type=click.Path(file_okay=False, path_type=Path),
    default="typings",
    show_default=True,
    help="The folder that pyright's stubPath names.",
)
def stubs(paths: tuple[Path, ...], stub_path: Path) -> None:
    """Write the stub with which pyright checks calls to actors.

    PATHS are Python files and folders, and by default the current folder. They are read, and not run.
    """
    names: set[str] = set()
    for path in paths or [Path()]:
        for file in _python_files(path):
            try:
                names.update(method_names(ast.parse(file.read_bytes(), file)))
            except (OSError, SyntaxError, ValueError) as error:
                click.echo(f"Skipped {file}: {error}", err=True)
    target = stub_path / PLACE
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(stub_for(names), encoding="utf-8")
    except OSError as error:
        raise click.FileError(str(target), error.strerror) from error
    click.echo(f"Wrote {counted(len(names), 'method name')} to {target}.", err=True)


def _python_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, folders, files in os.walk(path):
        is_environment = "pyvenv.cfg" in files
        folders[:] = [] if is_environment else [name for name in folders if not name.startswith(".")]
        yield from (Path(folder, name) for name in files if name.endswith(".py"))
