"""Tells the agent when an actor's import of a slow module could as well have come before its fork."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES

from aliquot._client import current
from aliquot._runtime_env.preloads import AUTOMATIC, read_at_import
from aliquot._wire import messages
from aliquot._worker.frameworks import imports

_servers_modules: set[str] = set()
_servers_path: set[str] = set()


def watch() -> None:
    """Call this in the fork server, so that it costs a worker nothing."""
    _servers_modules.update(_packages(sys.modules))
    _servers_path.update(sys.path)
    for name in AUTOMATIC:
        imports.around(name, partial(_before, name))


def _before(name: str) -> imports.After | None:
    if current.worker is None or current.worker.actor is None:
        return None
    earlier = dict(sys.modules)
    harmless = _servers_modules.union(sys.stdlib_module_names, AUTOMATIC)
    for other, module in earlier.items():
        # Some native libraries must load first, and say so: Isaac Gym refuses to follow PyTorch.
        if other.partition(".")[0] not in harmless and _file(module).endswith(tuple(EXTENSION_SUFFIXES)):
            return None
    variables = {
        variable: value for variable, value in os.environ.items() if read_at_import(variable, [name])
    }
    return partial(_after, messages.Imported(name, variables), set(earlier))


def _after(report: messages.Imported, earlier: set[str], module: object) -> None:
    own_folders = tuple(os.path.join(folder, "") for folder in set(sys.path) - _servers_path)
    brought = [*AUTOMATIC, *(_packages(sys.modules) - earlier)]
    # The server would have found other modules of those names, or none.
    if current.worker and not any(_file(sys.modules.get(name)).startswith(own_folders) for name in brought):
        current.worker.client.send(report)


def _packages(modules: Iterable[str]) -> set[str]:
    return {name for name in list(modules) if "." not in name}


def _file(module: object) -> str:
    """Read without waking a lazy module."""
    try:
        return str(object.__getattribute__(module, "__dict__").get("__file__"))
    except AttributeError:
        return ""
