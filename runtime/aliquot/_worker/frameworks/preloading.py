"""Tells the agent whether an actor's import of a slow module could as well have come before its fork."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Iterable
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from aliquot._client import current
from aliquot._runtime_env.preloads import (
    AUTOMATIC,
    READ_AFTER_THE_FORK,
    THREAD_VARIABLES,
    UNASKED_VARIABLE,
    read_at_import,
    thread_count_setters,
)
from aliquot._wire import messages
from aliquot._worker.frameworks import imports

_servers_modules: set[str] = set()
_servers_path: set[str] = set()
_unasked: set[str] = set()  # Preloaded, and not yet imported by the actor.


def watch() -> None:
    """Call this in the fork server, so that it costs a worker nothing."""
    _servers_modules.update(_packages(sys.modules))
    _servers_path.update(sys.path)
    _unasked.update(os.environ.pop(UNASKED_VARIABLE, "").split())
    for name in AUTOMATIC:
        imports.around(name, partial(_before, name))


def check_first_imports() -> None:
    """An actor that was born with a module may yet prepare for its import, where earlier ones did not."""
    if not _unasked:
        return
    plain, at_birth = builtins.__import__, {name: _variables(name) for name in _unasked}

    # No finder is asked for a module that is already loaded.
    def checking_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level and (package := name.partition(".")[0]) in _unasked:
            _unasked.difference_update((package, "numpy"))  # PyTorch imports NumPy.
            if not _unasked and builtins.__import__ is checking_import:
                builtins.__import__ = plain
            _catch_up(package, at_birth[package])
        return plain(name, globals, locals, fromlist, level)

    builtins.__import__ = checking_import


def _catch_up(name: str, at_birth: dict[str, str]) -> None:
    now = _variables(name)
    changed = {variable for variable, _ in now.items() ^ at_birth.items()}
    if changed.intersection(THREAD_VARIABLES):
        for set_thread_count in thread_count_setters:
            set_thread_count()
    if missed := sorted(changed.difference(READ_AFTER_THE_FORK)):
        print(
            f"aliquot: This actor changed {', '.join(missed)} before it imported {name}, which may be too "
            f"late: it was born with {name} loaded, since an earlier actor of its class changed nothing. "
            f"Set such variables in env_vars, or set ALIQUOT_AUTO_PRELOAD=0.",
            file=sys.stderr,
        )
    if changed and current.worker:
        current.worker.client.send(messages.Imported(name, now))


def _variables(name: str) -> dict[str, str]:
    return {variable: os.environ[variable] for variable in os.environ if read_at_import(variable, [name])}


def _before(name: str) -> imports.After | None:
    if current.worker is None or current.worker.actor is None:
        return None
    earlier = dict(sys.modules)
    harmless = _servers_modules.union(sys.stdlib_module_names, AUTOMATIC)
    for other, module in earlier.items():
        # Some native libraries must load first, and say so: Isaac Gym refuses to follow PyTorch.
        if other.partition(".")[0] not in harmless and _file(module).endswith(tuple(EXTENSION_SUFFIXES)):
            return None
    return partial(_after, messages.Imported(name, _variables(name)), set(earlier))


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
