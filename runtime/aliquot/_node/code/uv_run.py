"""Repeats a driver's `uv run`, on a node that does not have the environment that it made."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from aliquot._node.forking.environment import Interpreter
from aliquot._wire.specs import JobSpec
from aliquot.exceptions import RuntimeEnvSetupError

_OF_THE_COMMAND = ("-m", "--module", "-s", "--script", "--gui-script", "--directory", "--active")


def find_uv(path: str | None) -> str | None:
    """The uv of this interpreter's own packages, or else the one on `path`."""
    try:
        from uv import find_uv_bin

        return str(find_uv_bin())
    except (ImportError, FileNotFoundError):
        return shutil.which("uv", path=path)


def uv_run_interpreter(job: JobSpec, project: str, environ: Mapping[str, str]) -> Interpreter:
    """`project` is this node's copy of the driver's project folder. This blocks."""
    uv = find_uv(os.pathsep.join(filter(None, [environ.get("PATH"), os.environ.get("PATH")])))
    if uv is None:
        raise RuntimeEnvSetupError(
            "The driver was started by `uv run`, but this node has no uv. Install it, or set "
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 for the driver to use the node's own Python."
        )
    cwd = os.path.normpath(os.path.join(project, os.path.relpath(job.cwd, job.uv_project)))
    os.makedirs(cwd, exist_ok=True)
    options, command = split_options(job.uv_run, _options_with_values(uv))
    options = [word.replace(job.uv_project + os.sep, project + os.sep) for word in options]
    script = Path(cwd, command.replace(job.uv_project + os.sep, project + os.sep))
    if script.suffix == ".py" and script.is_file() and b"# /// script" in script.read_bytes():
        options += ["--no-project", "--with-requirements", str(script)]
    if not any(word.startswith(("-p", "--python=")) or word == "--python" for word in options):
        options += ["--python", job.python_version]
    # The variable names the driver's environment, which uv would warn of.
    return Interpreter(("env", "-u", "VIRTUAL_ENV", uv, "run", *options, "python"), cwd=cwd)


def split_options(words: tuple[str, ...], with_values: frozenset[str]) -> tuple[list[str], str]:
    """The options that choose the environment, and the first word of the command that follows them."""
    options: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--" or not word.startswith("-"):
            return options, next(rest, "") if word == "--" else word
        option = [word, next(rest, "")] if word in with_values else [word]
        if word.partition("=")[0] not in _OF_THE_COMMAND:
            options += option
    return options, ""


@cache
def _options_with_values(uv: str) -> frozenset[str]:
    """Asked of uv, which gains options with every release."""
    usage = subprocess.run([uv, "run", "--help"], capture_output=True, encoding="utf-8", check=False).stdout
    return frozenset(
        name for names in re.findall(r"(?m)^ +(?:(-\w), )?(--[\w-]+) <", usage) for name in names
    )
