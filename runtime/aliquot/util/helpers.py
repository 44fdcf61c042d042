"""Read the results of many calls as they finish."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from aliquot._api.objects import get, wait
from aliquot._core import ObjectRef

__all__ = ["as_completed", "map_unordered"]


def as_completed(
    refs: Iterable[ObjectRef[Any]], *, chunk_size: int = 10, yield_obj_refs: bool = False, **kwargs: Any
) -> Iterator[Any]:
    """Yield the value of each reference once, as the calls finish.

    Args:
        refs: The references. Each is let go once it has been yielded.
        chunk_size: How many results to wait for at a time. With 1, each comes as soon as it is ready.
        yield_obj_refs: Yield the references instead of their values.
        kwargs: `timeout` and `fetch_local`, as for `wait`. After a timeout, a smaller chunk is yielded.

    Raises:
        RayTaskError: A call failed. The results that were ready before it in its chunk come first.
    """
    _check(chunk_size, kwargs)
    return _completed(list(refs), chunk_size, yield_obj_refs, kwargs)


def map_unordered(
    fn: Any,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """Call `fn.remote(item)` for each item, and yield the results as the calls finish.

    At most `backpressure_size` results are unread at any time, so `items` may be endless. With None there
    is no limit. The other arguments are those of `as_completed`.
    """
    if not hasattr(fn, "remote"):
        raise TypeError(f"map_unordered takes a remote function, not {fn!r}. Pass aliquot.remote(function).")
    if backpressure_size is not None and backpressure_size < 1:
        raise ValueError(f"backpressure_size must be positive, or None, not {backpressure_size!r}.")
    _check(chunk_size, kwargs)

    def results() -> Iterator[Any]:
        pending: list[ObjectRef[Any]] = []
        for item in items:
            pending.append(fn.remote(item))
            while backpressure_size is not None and len(pending) >= backpressure_size:
                yield from _next_chunk(pending, chunk_size, yield_obj_refs, kwargs)
        yield from _completed(pending, chunk_size, yield_obj_refs, kwargs)

    return results()


def _check(chunk_size: int, for_wait: dict[str, Any]) -> None:
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be 1 or more, not {chunk_size!r}.")
    if "num_returns" in for_wait:
        raise ValueError("Give chunk_size instead of num_returns.")


def _completed(
    pending: list[ObjectRef[Any]], chunk_size: int, as_refs: bool, for_wait: dict[str, Any]
) -> Iterator[Any]:
    while pending:
        yield from _next_chunk(pending, chunk_size, as_refs, for_wait)


def _next_chunk(
    pending: list[ObjectRef[Any]], chunk_size: int, as_refs: bool, for_wait: dict[str, Any]
) -> Iterable[Any]:
    """Take what is ready out of `pending`."""
    ready, pending[:] = wait(pending, num_returns=min(chunk_size, len(pending)), **for_wait)
    return ready if as_refs else map(get, ready)
