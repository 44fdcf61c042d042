"""Make `import ray` give aliquot.

The folder `on_path` holds a package named `ray`. A process has the alias when that folder is on its
path, ahead of any installed Ray, and its children inherit it through PYTHONPATH. It costs nothing until
`ray` is imported, and other programs never see it.
"""

import os
import sys
from collections.abc import Mapping

_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "on_path")
_FOLDER_END = os.path.join("aliquot", "_ray", "on_path")


def with_alias(environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environ` in which Python has the alias."""
    others = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return {
        **environ,
        "PYTHONPATH": os.pathsep.join([_FOLDER, *(path for path in others if path != _FOLDER)]),
    }


def follow_driver() -> None:
    """Keep the driver's alias in a worker that has its own PYTHONPATH, or aliquot in another folder."""
    inherited = [*sys.path, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    if any(path.endswith(_FOLDER_END) for path in inherited):
        sys.path.insert(0, _FOLDER)
        os.environ["PYTHONPATH"] = with_alias(os.environ)["PYTHONPATH"]
