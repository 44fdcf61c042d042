"""Runs code just before and just after a module's first import."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

After = Callable[[Any], object]  # Gets the module.
Before = Callable[[], After | None]


def around(name: str, before: Before) -> None:
    """Call `before` when the import of `name` begins, and what it returns once that has succeeded."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.hooks.setdefault(name, []).append(before)


def after(name: str, action: After) -> None:
    """Call `action` with the module as soon as it is imported, which may be now."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        around(name, lambda: action)


class _Finder:
    def __init__(self) -> None:
        self.hooks: dict[str, list[Before]] = {}

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.hooks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in until the module runs. A program may find a module and never import it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        actions = [before() for before in _finder.hooks.get(name, ())]
        self._loader.exec_module(module)
        if _finder.hooks.pop(name, None):
            for action in filter(None, actions):
                action(sys.modules.get(name, module))  # A module may put another object in its place.


_finder = _Finder()
