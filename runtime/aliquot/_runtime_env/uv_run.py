"""Finds the `uv run` that started a driver, so that nodes without its environment can do likewise."""

import os
from contextlib import suppress


def find_uv_run() -> tuple[tuple[str, ...], str]:
    """The arguments after `uv run`, and the project's folder. Both are empty for any other driver."""
    enabled = os.environ.get("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "1").lower() not in ("0", "false")
    if not enabled or "UV_RUN_RECURSION_DEPTH" not in os.environ:
        return (), ""
    import psutil

    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            words = ancestor.cmdline()
            if "run" in words and os.path.basename(words[0]) == "uv":
                at = words.index("run")
                return (*words[1:at], *words[at + 1 :]), _project_folder()
    return (), ""


def _project_folder() -> str:
    from pathlib import Path

    folders = [Path.cwd(), *Path.cwd().parents]
    # A workspace's lock file lies above the pyproject.toml of its members.
    marked = (each for name in ("uv.lock", "pyproject.toml") for each in folders if (each / name).exists())
    return str(next(marked, folders[0]))
