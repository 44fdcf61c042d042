"""What the runtime is doing and has lately done, as data.

Each function looks at this process's runtime. In a process that has none, it looks at the one that
`address` names, or else at the one that is running on this machine; it never starts one.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from aliquot._observe import listings
from aliquot._observe.listings import Filter
from aliquot._observe.observer import CONTROLLER_SECONDS, observing
from aliquot._observe.status import read_status
from aliquot._wire.specs import Printout

__all__ = [
    "Record",
    "get_actor",
    "get_log",
    "get_node",
    "get_placement_group",
    "get_task",
    "list_actors",
    "list_nodes",
    "list_objects",
    "list_placement_groups",
    "list_tasks",
    "status",
]


class Record(dict[str, Any]):
    """A dict whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This record has no {name!r}. It has {', '.join(self)}.")
        return self[name]

    def asdict(self) -> dict[str, Any]:
        return dict(self)


class _Lister(Protocol):
    def __call__(
        self,
        address: str | None = None,
        filters: Iterable[Filter] | None = None,
        limit: int = 100,
        timeout: float = CONTROLLER_SECONDS,
        detail: bool = False,
    ) -> list[Record]: ...


def status(address: str | None = None) -> dict[str, Any]:
    """What `aliquot status --json` prints: the GPUs' shares, what waits, and the autoscaler's plan."""
    with observing(address) as observer:
        return read_status(observer)


def get_log(
    address: str | None = None,
    *,
    actor_id: str | None = None,
    pid: int | None = None,
    node_id: str | None = None,
    suffix: str | None = "out",
    tail: int = -1,
    follow: bool = False,
) -> Iterator[str]:
    """Yield the lines that workers have lately written, to stdout ("out"), stderr ("err") or both (None).

    `tail` keeps only the last so many, and `follow` then waits for more.
    """
    if suffix not in ("out", "err", None):
        raise ValueError(f"suffix is {suffix!r}, but must be 'out', 'err', or None for both.")
    wanted = {
        "actor": None if actor_id is None else listings.parse_id(actor_id, "actor_id"),
        "pid": None if pid is None else int(pid),
        "node": node_id,
        "stream": {"out": 1, "err": 2, None: None}[suffix],
    }

    def is_wanted(printout: Printout) -> bool:
        return all(value in (None, getattr(printout, field)) for field, value in wanted.items())

    def lines() -> Iterator[str]:
        with observing(address) as observer:
            for _, line in listings.output_lines(observer, is_wanted, tail, follow):
                yield f"{line}\n"

    return lines()


def _lister(kind: str, name: str, summary: str) -> _Lister:
    def list_records(
        address: str | None = None,
        filters: Iterable[Filter] | None = None,
        limit: int = 100,
        timeout: float = CONTROLLER_SECONDS,
        detail: bool = False,
    ) -> list[Record]:
        with observing(address, timeout) as observer:
            rows, count = listings.list_rows(observer, kind, filters or (), limit)
        if count > limit:
            warnings.warn(
                f"At least {count:,} {kind} match; limit={limit} leaves the rest out.", stacklevel=2
            )
        return [Record(row) for row in rows]

    list_records.__name__ = list_records.__qualname__ = name
    list_records.__doc__ = f"""{summary}

    A filter is (field, "=" or "!=", value), and ignores case. Records are always in full `detail`.
    """
    return list_records


def _getter(kind: str, name: str, key: str) -> Callable[..., Record | None]:
    def get_record(id: str, address: str | None = None, timeout: float = CONTROLLER_SECONDS) -> Record | None:
        """The record with this id, or None if there is none, or it has left the history."""
        with observing(address, timeout) as observer:
            rows, _ = listings.list_rows(observer, kind, [(key, "=", id)], 1)
        return Record(rows[0]) if rows else None

    get_record.__name__ = get_record.__qualname__ = name
    return get_record


list_actors = _lister("actors", "list_actors", "The living actors, then those that died last.")
list_tasks = _lister("tasks", "list_tasks", "Running calls, waiting ones, then those that ended last.")
list_placement_groups = _lister("groups", "list_placement_groups", "The groups, then those removed last.")
list_nodes = _lister("nodes", "list_nodes", "The nodes, then those lost last.")
list_objects = _lister(
    "objects", "list_objects", "Objects in the store, or whose reference left its process."
)

get_actor = _getter("actors", "get_actor", "actor_id")
get_task = _getter("tasks", "get_task", "task_id")
get_placement_group = _getter("groups", "get_placement_group", "placement_group_id")
get_node = _getter("nodes", "get_node", "node_id")
