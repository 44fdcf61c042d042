"""The alias: what makes `import ray` and the `ray` command give aliquot.

The folder `on_path` holds a package named `ray`, and `on_path/.bin` a command of that name. A process has
the alias when they come before any installed Ray, and its children inherit it through PYTHONPATH and PATH.
It costs nothing until `ray` is imported, and other programs never see it.
"""

import os
import sys
from collections.abc import Mapping

PACKAGE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "on_path")
COMMAND_FOLDER = os.path.join(PACKAGE_FOLDER, ".bin")
TUNE_VARIABLE = "ALIQUOT_TUNE"  # "ray" or "aliquot": which Tune `ray.tune` is.
_FOLDER_END = os.path.join("aliquot", "_ray", "on_path")


def with_alias(environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environ` that has the alias."""
    return {**environ, **_alias_variables(environ)}


def for_commands(environ: Mapping[str, str]) -> dict[str, str]:
    """Like `with_alias`, and a shell also finds this environment's `python` and console scripts."""
    path, scripts = environ.get("PATH", os.defpath), os.path.dirname(sys.executable)
    return with_alias(
        environ if scripts in path.split(os.pathsep) else {**environ, "PATH": _lead(scripts, path)}
    )


def follow_driver() -> None:
    """Keep the driver's alias in a worker that has its own PYTHONPATH, or aliquot in another folder."""
    inherited = [*sys.path, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    if any(path.endswith(_FOLDER_END) for path in inherited):
        sys.path.insert(0, PACKAGE_FOLDER)
        os.environ.update(_alias_variables(os.environ))


def _alias_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        "PYTHONPATH": _lead(PACKAGE_FOLDER, environ.get("PYTHONPATH", "")),
        "PATH": _lead(COMMAND_FOLDER, environ.get("PATH", os.defpath)),
        "ALIQUOT_PYTHON": sys.executable,
    }


def _lead(folder: str, search_path: str) -> str:
    others = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join([folder, *(other for other in others if other != folder)])
