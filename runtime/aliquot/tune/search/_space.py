"""From a nested search space to one config.

A config is fixed by its *draws*: for each variable, named by its path, the number drawn, the position
chosen, or what `sample_from` gave. Draws are small and can be stored, whatever else the space holds.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from aliquot.tune.search.sample import Categorical, Domain, Function, grid_search

Draws = dict[str, Any]
Draw = Callable[[str, Domain], Any]


class Variant(NamedTuple):
    config: dict[str, Any]
    draws: Draws


def is_grid(node: Any) -> bool:
    return isinstance(node, dict) and len(node) == 1 and "grid_search" in node


def _join(path: str, key: Any) -> str:
    part = key.replace("~", "~0").replace("/", "~1") if isinstance(key, str) else f"[{key!r}]"
    return f"{path}/{part}" if path else part


def _options(node: Any) -> list[Any] | None:
    if is_grid(node):
        return grid_search(node["grid_search"])["grid_search"]
    return node.categories if isinstance(node, Categorical) else None


def _children(node: Any) -> list[tuple[Any, Any]]:
    if (options := _options(node)) is not None:
        return list(enumerate(options))
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def variables(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every grid and domain with its path, those inside an option of another too."""
    if isinstance(node, Domain) or is_grid(node):
        yield path, node
    for key, child in _children(node):
        if isinstance(child, Domain | dict | list | tuple):
            yield from variables(child, _join(path, key))


def grid_cells(node: Any, path: str = "") -> Iterator[Draws]:
    """The draws of each combination of the grids. The first name, alphabetically, varies fastest."""
    if is_grid(node):
        for position, option in _children(node):
            yield from ({path: position, **cell} for cell in grid_cells(option, _join(path, position)))
        return
    gridded = [(key, child) for key, child in _children(node) if any(is_grid(v) for _, v in variables(child))]
    if gridded and isinstance(node, Categorical):
        raise ValueError(f"The choice at {path!r} has a grid_search inside it. Make both grid_search.")
    gridded.sort(key=lambda item: str(item[0]), reverse=True)
    for cells in itertools.product(*(grid_cells(child, _join(path, key)) for key, child in gridded)):
        yield {name: position for cell in cells for name, position in cell.items()}


def draws_of(node: Any, point: Any, path: str = "") -> Draws:
    """The draws that give the values in `point`, which is part of a config."""
    if (options := _options(node)) is not None:
        if point not in options:
            raise ValueError(f"points_to_evaluate gives {path} the value {point!r}, not one of {options}.")
        return {path: options.index(point)}
    if isinstance(node, Domain):
        return {path: point}
    if not any(variables(node)):
        if point != node:
            raise ValueError(
                f"points_to_evaluate gives {path} the value {point!r}, but it is fixed: {node!r}."
            )
        return {}
    if not isinstance(point, dict | list | tuple):
        raise ValueError(f"points_to_evaluate gives {path} the value {point!r}, but it has several parts.")
    children, draws = dict(_children(node)), {}
    for key, value in _children(point):
        if key not in children:
            raise ValueError(f"points_to_evaluate names {_join(path, key)!r}, which the space lacks.")
        draws.update(draws_of(children[key], value, _join(path, key)))
    return draws


def resolve(space: dict[str, Any], given: Draws, draw: Draw) -> Variant:
    """Make a config from the `given` draws, calling `draw` for each that is missing."""
    resolver = _Resolver(space, dict(given), draw)
    return Variant(dict(resolver.value(space, "")), resolver.draws)


class _Resolver:
    def __init__(self, space: dict[str, Any], draws: Draws, draw: Draw) -> None:
        self.draws = draws
        self._space, self._draw = space, draw
        self._calling: list[str] = []

    def value(self, node: Any, path: str) -> Any:
        if isinstance(node, Domain) or is_grid(node):
            if path not in self.draws:
                self.draws[path] = (
                    self._call(node, path) if isinstance(node, Function) else self._draw(path, node)
                )
            drawn = self.draws[path]
            options = _options(node)
            return drawn if options is None else self.value(options[drawn], _join(path, drawn))
        if not any(variables(node)):
            return node
        values = {key: self.value(child, _join(path, key)) for key, child in _children(node)}
        if isinstance(node, dict):
            filled = copy.copy(node)
            filled.update(values)
            return filled
        return getattr(node, "_make", type(node))(values.values())

    def _call(self, function: Function, path: str) -> Any:
        if path in self._calling:
            circle = " needs ".join([*self._calling[self._calling.index(path) :], path])
            raise ValueError(f"These sample_from functions depend on each other: {circle}.")
        self._calling.append(path)
        value = function._call(_View(self, self._space, ""))
        self._calling.pop()
        if isinstance(value, _View):
            return self.value(value._node, value._path)
        if any(is_grid(variable) for _, variable in variables(value)):
            raise ValueError(
                f"The sample_from at {path!r} returned a grid_search. Put the grid in the space."
            )
        return self.value(value, f"{path}/()")


class _View(Mapping[Any, Any]):
    """The config as `sample_from` sees it: drawn on access, and readable as `spec.config.name` too."""

    def __init__(self, resolver: _Resolver, node: dict[Any, Any], path: str) -> None:
        self._resolver, self._node, self._path = resolver, node, path

    def __getitem__(self, key: Any) -> Any:
        if key == "config" and not self._path and key not in self._node:
            return self
        child, path = self._node[key], _join(self._path, key)
        if not isinstance(child, dict) or is_grid(child):
            child = self._resolver.value(child, path)
        return _View(self._resolver, child, path) if isinstance(child, dict) else child

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The config has no {name!r}. It has {list(self._node)}.") from None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._node)

    def __len__(self) -> int:
        return len(self._node)
