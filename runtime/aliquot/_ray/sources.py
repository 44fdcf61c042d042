"""How the tables of Ray's names say where a value comes from."""

from pkgutil import resolve_name
from typing import Any, NamedTuple

from aliquot._ray.absent import placeholder


class Source(NamedTuple):
    """A value that is imported at its first use, so that `import ray` loads nothing for it."""

    path: str  # "module:attribute"


class Computed(NamedTuple):
    """A module's variable that changes: the function at `path` is called at each use."""

    path: str


def from_module(module: str, *names: str) -> dict[str, Source]:
    return {name: Source(f"{module}:{name}") for name in names}


def absent(module: str, *names: str) -> dict[str, type]:
    """Names that can be imported, and raise if they are called."""
    return {name: placeholder(f"{module}.{name}") for name in names}


def value_of(entry: object) -> Any:
    if isinstance(entry, Computed):
        return resolve_name(entry.path)()
    return resolve_name(entry.path) if isinstance(entry, Source) else entry
