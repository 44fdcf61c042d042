"""Notices when a driver reloads a module or changes `sys.path`, so that later calls see the same code.

Such a change becomes part of the runtime environment of later calls, which therefore get new workers.
Nothing is checked for each call: a finder on `sys.meta_path` hears of every import and reload.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from aliquot._runtime_env.uris import is_within

_LIBRARY_MARKS = ("site-packages", "dist-packages", f"{os.sep}lib{os.sep}python")

late_folders: list[str] = []  # On this process's path, though processes that started earlier lack them.


def program_folders(sys_path: Sequence[str]) -> tuple[str, ...]:
    """The entries of an import path that are the program's, and not its interpreter's."""
    return tuple(path for path in sys_path if not any(mark in path for mark in _LIBRARY_MARKS))


def library_folders(sys_path: Sequence[str]) -> tuple[str, ...]:
    """The other entries, and those inside aliquot, where one stands for an installed Ray."""
    programs, ours = program_folders(sys_path), os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return tuple(path for path in sys_path if path not in programs or is_within(path, ours))


def absolute_sys_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(path) for path in sys.path if isinstance(path, str))


class ImportWatch:
    """A finder that finds nothing. It calls `on_change` from within an import, so that must not block."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.reloaded: list[str] = []  # The file of each module that has run again.
        self.sys_path: tuple[str, ...] = ()  # Empty while it has no folder that the job's workers lack.
        self._on_change = on_change
        self._first_path = absolute_sys_path()
        self._seen_path = list(sys.path)
        self._files: dict[str, str] = {}  # Of the program's modules that have been seen loaded.
        self._note_loaded(list(sys.modules))
        self._unconfirmed: list[str] = []  # Looked for, but perhaps never found.

    def start(self) -> None:
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        # A new list, since another thread may be half way through this one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        late_folders.clear()

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> None:
        file = getattr(target, "__file__", None)
        if file is None and name not in sys.modules:  # Taken out of sys.modules, and imported again?
            file = self._files.pop(name, None)
        if file is not None:
            self.reloaded.append(file)
            self._on_change()
        self._unconfirmed.append(name)
        del self._unconfirmed[:-10_000]
        self.check_path()

    def catch_up(self) -> None:
        """Call before routing a call."""
        self.check_path()
        if self._unconfirmed:
            names, self._unconfirmed = self._unconfirmed, []
            self._note_loaded(names)

    def check_path(self) -> None:
        if sys.path == self._seen_path:
            return
        self._seen_path = list(sys.path)
        now = absolute_sys_path()
        added = [folder for folder in program_folders(now) if folder not in self._first_path]
        late_folders.extend(folder for folder in added if folder not in late_folders)
        if added and not set(added) <= set(self.sys_path):
            self.sys_path = tuple(dict.fromkeys([*now, *self.sys_path, *self._first_path]))
            self._on_change()

    def _note_loaded(self, names: list[str]) -> None:
        for name in names:
            if (file := _file_of(name)) and program_folders([file]):
                self._files[name] = file


def reduce_with_folder(value: object) -> Any:
    """Pickle a class or function from a late folder so that any process on this machine can import it."""
    if isinstance(value, type | FunctionType) and (file := _file_of(value.__module__)):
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


def _file_of(name: str) -> str | None:
    module = sys.modules.get(name)
    if not issubclass(type(module), ModuleType):
        return None
    # Not getattr, which would wake a module that loads lazily.
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None
