"""What the runtime is doing and has lately done, as data.

Each function looks at this process's runtime. In a process that has none, it looks at the one that
`address` names, or else at the one that is running on this machine; it never starts one.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Protocol

from aliquot._core import ObjectRef
from aliquot._observe import listings, summaries
from aliquot._observe.listings import Filter
from aliquot._observe.observer import CONTROLLER_SECONDS, Observer, observing
from aliquot._observe.status import read_status
from aliquot._wire import queries
from aliquot._wire.specs import Printout

__all__ = [
    "RayStateApiException",
    "Record",
    "get_actor",
    "get_job",
    "get_log",
    "get_node",
    "get_objects",
    "get_placement_group",
    "get_task",
    "get_worker",
    "list_actors",
    "list_jobs",
    "list_logs",
    "list_nodes",
    "list_objects",
    "list_placement_groups",
    "list_tasks",
    "list_workers",
    "status",
    "summarize_actors",
    "summarize_objects",
    "summarize_tasks",
]

_ANSI_STYLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class RayStateApiException(Exception):
    """A process did not answer in time, and the caller asked with `raise_on_missing_output`."""


class Record(dict[str, Any]):
    """A dict whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This record has no {name!r}. It has {', '.join(self)}.")
        return Record(self[name]) if name == "driver_info" and self[name] else self[name]

    def asdict(self) -> dict[str, Any]:
        """A plain copy."""
        return dict(self)


class _Lister(Protocol):
    def __call__(
        self,
        address: str | None = None,
        filters: Iterable[Filter] | None = None,
        limit: int = 100,
        timeout: float = CONTROLLER_SECONDS,
        detail: bool = False,
        raise_on_missing_output: bool = False,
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
    node_ip: str | None = None,
    filename: str | None = None,
    filter_ansi_code: bool = False,
    timeout: float = CONTROLLER_SECONDS,
) -> Iterator[str]:
    """Yield the lines that workers have lately written, to stdout ("out"), stderr ("err") or both (None).

    `actor_id`, `pid`, `node_id` and `node_ip` narrow down whose. `tail` keeps only the last so many, and
    `follow` then waits for more. `filter_ansi_code` removes colours. `filename` is one that `list_logs`
    gave, and takes the place of `suffix`.
    """
    if suffix not in ("out", "err", None):
        raise ValueError(f"suffix is {suffix!r}, but must be 'out', 'err', or None for both.")
    wanted = {
        "actor": None if actor_id is None else listings.parse_id(actor_id, "actor_id"),
        "pid": None if pid is None else int(pid),
        "node": node_id,
        "stream": {"out": 1, "err": 2, None: None}[None if filename else suffix],
    }

    def lines() -> Iterator[str]:
        with observing(address, timeout) as observer:
            is_at_ip = _test_for_ip(observer, node_ip)

            def is_wanted(printout: Printout) -> bool:
                matches = all(value in (None, getattr(printout, field)) for field, value in wanted.items())
                return matches and is_at_ip(printout) and (not filename or filename == _log_name(printout))

            for _, line in listings.output_lines(observer, is_wanted, tail, follow):
                yield f"{_ANSI_STYLE.sub('', line) if filter_ansi_code else line}\n"

    return lines()


def list_logs(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    glob_filter: str | None = None,
    timeout: float = CONTROLLER_SECONDS,
) -> dict[str, list[str]]:
    """Names for `get_log(filename=...)`, under "worker_out" and "worker_err".

    There is one for each stream of each worker whose output is still kept. They name no files on disk.
    `node_id` and `node_ip` narrow down whose, and `glob_filter`, such as "*-4182.*", which names.
    """
    with observing(address, timeout) as observer:
        is_at_ip, printouts = _test_for_ip(observer, node_ip), next(listings.new_printouts(observer))
    names = {_log_name(each) for each in printouts if node_id in (None, each.node) and is_at_ip(each)}
    found: dict[str, list[str]] = {}
    for name in sorted(names):
        if fnmatchcase(name, glob_filter or "*"):
            found.setdefault(f"worker_{name.rpartition('.')[2]}", []).append(name)
    return found


def _log_name(printout: Printout) -> str:
    suffix = "out" if printout.stream == 1 else "err"
    return f"worker-{printout.node[:8]}-{printout.job:08x}-{printout.pid}.{suffix}"


def _test_for_ip(observer: Observer, node_ip: str | None) -> Callable[[Printout], bool]:
    nodes = observer.ask(queries.NodeRows()) if node_ip else ()
    ids = {node["node_id"] for node in nodes if node["node_ip"] == node_ip}
    return lambda printout: not node_ip or printout.node in ids


def _lister(kind: str, name: str, summary: str) -> _Lister:
    def list_records(
        address: str | None = None,
        filters: Iterable[Filter] | None = None,
        limit: int = 100,
        timeout: float = CONTROLLER_SECONDS,
        detail: bool = False,
        raise_on_missing_output: bool = False,
    ) -> list[Record]:
        with observing(address, timeout) as observer:
            rows, count = listings.list_rows(observer, kind, filters or (), limit)
        _check_complete(observer, raise_on_missing_output)
        if count > limit:
            warnings.warn(
                f"At least {count:,} {kind} match; limit={limit} leaves the rest out.", stacklevel=2
            )
        return [Record(row) for row in rows]

    list_records.__name__ = list_records.__qualname__ = name
    list_records.__doc__ = f"""{summary}

    A filter is (field, "=" or "!=", value), and ignores case. Records are always in full `detail`. If a
    process does not answer, this warns, or with `raise_on_missing_output` raises `RayStateApiException`.
    """
    return list_records


def _getter(kind: str, name: str, key: str) -> Callable[..., Record | None]:
    def get_record(
        id: str | ObjectRef[Any],
        address: str | None = None,
        timeout: float = CONTROLLER_SECONDS,
        _explain: bool = False,  # Ray's switch for a progress line. There is none to print.
    ) -> Record | None:
        """The record with this id, or None if there is none, or it has left the history."""
        if isinstance(id, ObjectRef):
            id = id.task_id().hex()
        with observing(address, timeout) as observer:
            rows, _ = listings.list_rows(observer, kind, [(key, "=", id)], 1)
        return Record(rows[0]) if rows else None

    get_record.__name__ = get_record.__qualname__ = name
    return get_record


def _summarizer(kind: str, summary: str) -> Callable[..., dict[str, Any]]:
    def summarize(
        address: str | None = None, timeout: float = CONTROLLER_SECONDS, raise_on_missing_output: bool = False
    ) -> dict[str, Any]:
        with observing(address, timeout) as observer:
            counts = summaries.summarize(observer, kind)
        _check_complete(observer, raise_on_missing_output)
        return counts

    summarize.__name__ = summarize.__qualname__ = f"summarize_{kind}"
    summarize.__doc__ = f'{summary}, under ["cluster"]["summary"]. It counts what `list_{kind}` can show.'
    return summarize


def _check_complete(observer: Observer, is_required: bool) -> None:
    if is_required and observer.unanswered:
        raise RayStateApiException(
            f"{observer.unanswered} process(es) did not answer in time. To get what the others know, "
            f"pass raise_on_missing_output=False."
        )


def get_objects(id: str, address: str | None = None, timeout: float = CONTROLLER_SECONDS) -> list[Record]:
    """The record of the object with this id, in a list that is empty if there is none."""
    return list_objects(address, [("object_id", "=", id)], timeout=timeout)


def get_job(id: str, address: str | None = None, timeout: float = CONTROLLER_SECONDS) -> Record | None:
    """The job with this `job_id` or `submission_id`, or None."""
    jobs = list_jobs(address, limit=listings.MOST_ROWS, timeout=timeout)
    return next((job for job in jobs if id in (job.job_id, job.submission_id)), None)


list_actors = _lister("actors", "list_actors", "The living actors, then those that died last.")
list_tasks = _lister("tasks", "list_tasks", "Running calls, waiting ones, then those that ended last.")
list_placement_groups = _lister("groups", "list_placement_groups", "The groups, then those removed last.")
list_nodes = _lister("nodes", "list_nodes", "The nodes, then those lost last.")
list_objects = _lister(
    "objects", "list_objects", "Objects in the store, or whose reference left its process."
)
list_jobs = _lister("jobs", "list_jobs", "The submitted jobs, then the drivers that joined by themselves.")
list_workers = _lister("workers", "list_workers", "The workers and drivers, then those that ended last.")

summarize_tasks = _summarizer("tasks", "How many calls of each function are in each state")
summarize_actors = _summarizer("actors", "How many actors of each class are in each state")
summarize_objects = _summarizer("objects", "The number and size of the objects in each state")

get_actor = _getter("actors", "get_actor", "actor_id")
get_task = _getter("tasks", "get_task", "task_id")
get_placement_group = _getter("groups", "get_placement_group", "placement_group_id")
get_node = _getter("nodes", "get_node", "node_id")
get_worker = _getter("workers", "get_worker", "worker_id")
