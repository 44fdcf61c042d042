"""Find out which part of a value stops it from being sent to another process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from aliquot._api.calls.actors import ActorClass
from aliquot._api.calls.functions import RemoteFunction
from aliquot._store import serialization, unpicklable

__all__ = ["FailureTuple", "inspect_serializability"]

_REBUILT_WITH_A_CLASS = (".__dict__", ".__weakref__", "._abc_impl")  # They do not pickle, and need not.


@dataclass(frozen=True, eq=False)
class FailureTuple:
    """A part that cannot be pickled.

    Attributes:
        obj: The part.
        path: The name of the inspected value, then each step from it to the part.
        parent: What holds the part, or None if the part is the inspected value itself.
    """

    obj: Any
    path: tuple[str, ...]
    parent: Any

    def __repr__(self) -> str:
        return f"FailureTuple({type(self.obj).__qualname__} at {''.join(self.path)})"


def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int | None = None, print_file: TextIO | None = None
) -> tuple[bool, set[FailureTuple]]:
    """Print where each part of a value, function or class is that cannot be pickled. It needs no runtime.

    Args:
        base_obj: What to inspect. Functions are searched through their globals and closures.
        name: What to call it in the report.
        depth: How many steps to go into it. By default there is no limit.
        print_file: Where to print, in place of stdout.

    Returns:
        Whether it can be pickled, and the innermost parts that cannot.
    """
    if isinstance(base_obj, ActorClass):
        base_obj = base_obj.__ray_actor_class__
    elif isinstance(base_obj, RemoteFunction):
        base_obj = base_obj._function
    name = name or getattr(base_obj, "__name__", "value")
    failures = [] if _can_pickle(base_obj) else list(_innermost(base_obj, name, depth))
    print(f"{name} can{'not' if failures else ''} be serialized.", file=print_file)
    for failure in failures:
        kind = type(failure.obj)
        print(f"  {''.join(failure.path)} is a {kind.__module__}.{kind.__qualname__}", file=print_file)
    return not failures, set(failures)


def _innermost(root: object, name: str, depth: int | None) -> Iterator[FailureTuple]:
    """Follow the parts that fail, down to those that no failing part of their own explains."""
    failing = [FailureTuple(root, (name,), None)]
    verdicts = {id(root): (root, False)}  # Keeping each part alive keeps its id from being reused.
    blamed = False
    for failure in failing:
        explained = False
        for step, part in _parts(failure.obj) if depth is None or len(failure.path) <= depth else ():
            if id(part) not in verdicts:
                verdicts[id(part)] = part, _can_pickle(part)
                if not verdicts[id(part)][1]:
                    failing.append(FailureTuple(part, (*failure.path, step), failure.obj))
            explained = explained or not verdicts[id(part)][1]
        if not explained:
            blamed = True
            yield failure
    if not blamed:  # The failing parts hold each other in a circle, so none is innermost.
        yield failing[0]


def _parts(value: object) -> list[tuple[str, object]]:
    parts: list[tuple[str, object]] = []
    with contextlib.suppress(Exception):  # Looking inside a user's object can raise anything.
        parts.extend(unpicklable.parts_of(value))
    return [(step, part) for step, part in parts if step not in _REBUILT_WITH_A_CLASS]


def _can_pickle(value: object) -> bool:
    try:
        serialization.dumps(value)
    except TypeError:
        return False
    return True
