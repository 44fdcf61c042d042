"""Generators whose items come back together: with a number for `num_returns`, or with "dynamic".

Each item is packed as it is yielded, so that the worker never holds them all in its own memory.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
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
        self.is_dynamic = target.spec.collects_items
        self._most = sys.maxsize if self.is_dynamic else target.spec.num_returns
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
        if self.is_dynamic:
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
    if not _may_yield(function):
        return function

    @functools.wraps(function)
    def collect(*args: Any, **kwargs: Any) -> Any:
        value, collection = function(*args, **kwargs), begin()
        if isinstance(value, AsyncGenerator):
            return _collect_async(value, collection)
        # A decorator may have made something else of the items, such as a list.
        return _collect(value, collection) if isinstance(value, Generator) or collection.is_dynamic else value

    return collect


def _may_yield(function: Callable[..., Any]) -> bool:
    if hasattr(function, "__code__") and not hasattr(function, "__wrapped__"):  # Quick, as most are.
        return bool(function.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))
    layers = (function, inspect.unwrap(function))
    return any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in layers)


def _collect(items: Iterable[object], collection: Collection) -> object:
    try:
        all(map(collection.add, items))
    except Exception as error:
        return collection.finish(error)
    return collection.finish()


async def _collect_async(items: AsyncGenerator[object, None], collection: Collection) -> object:
    try:
        async for item in items:
            if not collection.add(item):
                break
    except Exception as error:
        return collection.finish(error)
    return collection.finish()
