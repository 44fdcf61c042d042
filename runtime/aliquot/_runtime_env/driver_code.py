"""Notices when a driver reloads a module or changes `sys.path`, so that later calls see the same code.

Such a change becomes part of the runtime environment of later calls, which therefore get new workers.
Nothing is checked for each call: a finder on `sys.meta_path` hears of every import and reload.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from itertools import takewhile
from types import FunctionType, ModuleType
from typing import Any

from aliquot._runtime_env.uris import is_within
from aliquot._wire.tuples import NamedTuple

DRIVER_CODE = "_driver_code"  # The key of a merged environment that holds a `DriverCode`.

_LIBRARY_MARKS = ("site-packages", "dist-packages", f"{os.sep}lib{os.sep}python")

late_folders: list[str] = []  # On this process's path, though processes that started earlier lack them.


class DriverCode(NamedTuple):
    """How the driver's imports have changed since `init`."""

    reloads: int = 0
    prepended: tuple[str, ...] = ()  # Folders put on `sys.path`, before and after its installed packages.
    appended: tuple[str, ...] = ()

    @classmethod
    def of(cls, env: Mapping[str, Any]) -> DriverCode:
        return cls(*env.get(DRIVER_CODE, ()))

    def around(self, sys_path: Sequence[str]) -> tuple[str, ...]:
        return *self.prepended, *sys_path, *self.appended


def program_folders(sys_path: Sequence[str]) -> tuple[str, ...]:
    """The entries of an import path that are the program's, and not its interpreter's."""
    return tuple(path for path in sys_path if not any(mark in path for mark in _LIBRARY_MARKS))


def library_folders(sys_path: Sequence[str]) -> tuple[str, ...]:
    """The other entries, and those inside aliquot, where one stands for an installed Ray."""
    programs, ours = program_folders(sys_path), os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return tuple(path for path in sys_path if path not in programs or is_within(path, ours))


class ImportWatch:
    """A finder that finds nothing. It calls `on_change` from within an import, so that must not block."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.changes = DriverCode()
        self.reloaded: list[str] = []  # The file of each module that has run again.
        self._on_change = on_change
        self._seen_path = list(sys.path)
        self._known_folders = set(_absolute(sys.path))
        self._loaded: dict[str, ModuleType | None] = dict(sys.modules)
        self._sought: set[str] = set()  # Looked for since the last call was routed, and perhaps never found.

    def start(self) -> None:
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        # A new list, since another thread may be half way through this one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        late_folders.clear()

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> None:
        if target is None and name not in sys.modules:  # Taken out of sys.modules, and imported again?
            target = self._loaded.pop(name, None)
        if file := _file_of(target):
            self.reloaded.append(file)
            self._change(reloads=len(self.reloaded))
        if not self._sought:  # The next call must catch up, even if its route is known.
            self._on_change()
        self._sought.add(name)
        self._check_path()

    def catch_up(self) -> None:
        """Call before routing a call."""
        self._check_path()
        if self._sought:
            names, self._sought = self._sought, set()
            self._loaded.update({name: sys.modules.get(name) for name in list(names)})

    def _check_path(self) -> None:
        if sys.path == self._seen_path:
            return
        self._seen_path = list(sys.path)
        now = _absolute(self._seen_path)
        if added := [folder for folder in program_folders(now) if folder not in self._known_folders]:
            self._known_folders.update(added)
            late_folders.extend(added)
            leading = set(takewhile(lambda folder: program_folders([folder]), now))
            self._change(
                prepended=(*(each for each in added if each in leading), *self.changes.prepended),
                appended=(*self.changes.appended, *(each for each in added if each not in leading)),
            )

    def _change(self, **fields: Any) -> None:
        self.changes = self.changes._replace(**fields)
        self._on_change()


def reduce_with_folder(value: object) -> Any:
    """Pickle a class or function from a late folder so that any process on this machine can import it."""
    if isinstance(value, type | FunctionType) and (file := _file_of(sys.modules.get(value.__module__))):
        top = value.__module__.partition(".")[0]
        for folder in late_folders:
            if is_within(file, f"{folder}/{top}") or file.startswith(f"{folder}/{top}."):
                return _import_from, (folder, value.__module__, value.__qualname__)
    return NotImplemented


def _import_from(folder: str, module: str, name: str) -> Any:
    if folder not in sys.path:
        sys.path.append(folder)
        late_folders.append(folder)
    found: Any = import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def _absolute(sys_path: Sequence[object]) -> list[str]:
    return [os.path.abspath(path) for path in sys_path if isinstance(path, str)]


def _file_of(module: object) -> str | None:
    if not issubclass(type(module), ModuleType):
        return None
    # Not getattr, which would wake a module that loads lazily.
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None
