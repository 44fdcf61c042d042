"""Generators whose items come back together: with a number for `num_returns`, or with "dynamic".

Each item is packed as it is yielded, so that the worker never holds them all in its own memory.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from aliquot._api.calls.dynamic import DynamicObjectRefGenerator
from aliquot._core import ObjectRef, Target

Ref = ObjectRef[Any]


class Outcomes(list[Ref]):
    """A call's results, packed already. Some may be errors."""


class Collection:
    """The items of one call."""

    def __init__(
        self, target: Target, put: Callable[[object], Ref], put_error: Callable[[Exception], Ref]
    ) -> None:
        self._target, self._put, self._put_error = target, put, put_error
        self._most = sys.maxsize if target.spec.collects_items else target.spec.num_returns
        self._refs = Outcomes()

    def add(self, item: object) -> bool:
        """Return whether there was room for it."""
        if len(self._refs) == self._most:
            print(
                f"{self._target.spec.name} has num_returns={self._most}, so later items are dropped.",
                file=sys.stderr,
            )
            return False
        self._refs.append(self._put(item))
        return True

    def finish(self, error: Exception | None = None) -> Outcomes | DynamicObjectRefGenerator:
        """What was yielded before an error stays good, and the error takes the place of the rest."""
        spec, refs = self._target.spec, self._refs
        if isinstance(error, self._target.retry_on):
            raise error
        if spec.collects_items:
            return DynamicObjectRefGenerator(refs if error is None else [*refs, self._put_error(error)])
        if len(refs) < self._most:
            error = error or ValueError(
                f"{spec.name} has num_returns={self._most}, but it yielded {len(refs)}."
            )
            if not refs:
                raise error
            refs += [self._put_error(error)] * (self._most - len(refs))
        elif error is not None:
            raise error
        return refs


def collecting(function: Callable[..., Any], begin: Callable[[], Collection]) -> Callable[..., Any]:
    """A generator function, made to return its items together. Any other function is left as it is."""

    def collect(*args: Any, **kwargs: Any) -> Any:
        collection = begin()
        try:
            all(map(collection.add, function(*args, **kwargs)))
        except Exception as error:
            return collection.finish(error)
        return collection.finish()

    async def collect_async(*args: Any, **kwargs: Any) -> Any:
        collection = begin()
        try:
            async for item in function(*args, **kwargs):
                if not collection.add(item):
                    break
        except Exception as error:
            return collection.finish(error)
        return collection.finish()

    layers = (function, inspect.unwrap(function))
    if any(map(inspect.isasyncgenfunction, layers)):
        return functools.wraps(function)(collect_async)
    return functools.wraps(function)(collect) if any(map(inspect.isgeneratorfunction, layers)) else function
