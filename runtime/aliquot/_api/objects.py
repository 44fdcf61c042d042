"""Making, reading, awaiting and cancelling objects."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar, overload

from aliquot._client import current
from aliquot._client.client import Client
from aliquot._client.shell import local_copies, remote_values
from aliquot._client.shell.generator import ObjectRefGenerator
from aliquot._core import ObjectRef, count_ready, load_all, split_ready
from aliquot.exceptions import GetTimeoutError, RaySystemError

T = TypeVar("T")
Waitable = TypeVar("Waitable", bound=ObjectRef[Any] | ObjectRefGenerator[Any])


def put(value: T, *, _tensor_transport: str | None = None) -> ObjectRef[T]:
    """Store a copy of `value`, for any number of calls to read, and return a reference to it.

    Large values go to shared memory. The object lasts until the last reference to it is gone.

    Raises:
        TypeError: `value` cannot be pickled, or is a reference itself.
        ObjectStoreFullError: There is no room for it, in memory or on disk.
    """
    if type(value) is ObjectRef:
        raise TypeError("put() was given a reference, which can be passed as it is. To nest it, put([ref]).")
    if _tensor_transport is not None:
        raise ValueError("aliquot does not support _tensor_transport. Send GPU tensors with util.collective.")
    return (current.context or current.require()).client.values.put(value)


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | None = None, _use_object_store: bool = False) -> Any:
    """Return the value of a reference, or the values of a list of them.

    Args:
        object_refs: What `.remote()` or `put` returned, or a list of those. Values come in the same order.
        timeout: The most seconds to wait, for the calls and for copies from other nodes. None is no limit.
        _use_object_store: Ray needs this to read a result of `tensor_transport` from outside its collective
            group. Here that works either way.

    Raises:
        GetTimeoutError: The time ran out. The calls go on.
        ObjectLostError: A value was lost with its node, and could not be computed again.
        RayTaskError: A call raised. This comes as soon as one has, and is also of the original's class.
    """
    began = 0.0 if timeout is None else time.monotonic()
    if type(object_refs) is ObjectRef:
        if not object_refs._done:
            _wait_for_all(object_refs._client, [object_refs], timeout)
        payload = object_refs._payload
        if type(payload) is not tuple:
            return payload
        try:
            if began and object_refs._client.values.blobs.may_be_remote:
                return remote_values.load_within(began, _seconds(timeout), object_refs)
            return object_refs._client.values.load(object_refs)
        except RaySystemError:
            if object_refs._failed or not object_refs._client.inherited:
                raise
        return current.successor(object_refs._client).values.unpack(payload)
    if isinstance(object_refs, ObjectRefGenerator):
        return object_refs
    if hasattr(object_refs, "_aliquot_result"):  # A compiled graph's.
        return object_refs.get(timeout)
    if current.inherited and isinstance(object_refs, list) and any(map(_is_inherited, object_refs)):
        return _get_one_by_one(object_refs, timeout)
    refs, client, ready = survey(object_refs, "get", distinct=False)
    if client is None:
        return []
    if ready < len(refs):
        _wait_for_all(client, refs, timeout)
    if client.values.blobs.may_be_remote and not any(ref._failed for ref in refs):
        client.values.blobs.prefetch(ref._payload for ref in refs)
        if began:
            return load_all(refs, lambda ref: remote_values.load_within(began, _seconds(timeout), ref))
    return load_all(refs, client.values.load)


def wait(
    ray_waitables: Sequence[Waitable],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[Waitable], list[Waitable]]:
    """Wait until `num_returns` of the references are ready, or for `timeout` seconds.

    A reference is ready once its call has ended, with a value or an error. A stream is ready when its
    next item is, or when it has ended.

    Args:
        ray_waitables: A list of distinct references or streams.
        num_returns: How many to wait for, from 1 to the length of the list.
        timeout: The most seconds to wait, or None for no limit.
        fetch_local: Whether a large value that another node made is ready only once it has been copied
            to this node. With False, nothing is copied.

    Returns:
        Those that are ready, at most `num_returns`, and the rest, both in their given order.

    Raises:
        TypeError: `ray_waitables` is not a list of references or streams.
        ValueError: One is given twice, or `num_returns` or `timeout` is out of range.
    """
    refs: Any = ray_waitables
    first = refs[0] if type(refs) is list and refs else None
    ready = count_ready(refs, first._client, True) if type(first) is ObjectRef else -1
    if ready < 0:
        return _wait_with_streams(refs, num_returns, timeout, fetch_local)
    if not (hasattr(num_returns, "__index__") and 0 < num_returns <= len(refs)):
        raise ValueError(
            f"num_returns is {num_returns!r}, but must be from 1 to the {len(refs)} references given."
        )
    client = refs[0]._client
    if fetch_local and client.values.blobs.may_be_remote:
        return local_copies.wait(
            client.waiting, client.values.blobs, refs, num_returns, _seconds(timeout), ready
        )
    if ready < num_returns:
        client.waiting.block(refs, num_returns, _seconds(timeout), False)
    return split_ready(refs, num_returns)


def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any], *, force: bool = False, recursive: bool = True
) -> None:
    """Cancel the call behind a reference or a stream; `get` then raises `TaskCancelledError`.

    A call that has not begun never runs. A running task gets KeyboardInterrupt, or with `force` its
    worker is killed; an async method gets CancelledError; a running sync method runs to its end.
    With `recursive`, so are the calls that it made.

    Raises:
        TypeError: `ray_waitable` is neither a reference nor a stream.
        ValueError: `force` was given for an actor's call.
    """
    ref = ray_waitable.completed() if isinstance(ray_waitable, ObjectRefGenerator) else ray_waitable
    if type(ref) is not ObjectRef:
        raise TypeError(
            f"cancel() takes a reference or a stream, not {type(ref).__name__}. For an actor, use kill()."
        )
    ref._client.references.cancel(ref, force, recursive)


def _wait_for_all(client: Client, refs: list[ObjectRef[Any]], timeout: float | None) -> None:
    if not client.waiting.block(refs, len(refs), -1 if timeout is None else _seconds(timeout), True):
        late = next((ref for ref in refs if not ref._done), None)
        if late is not None:
            from aliquot._observe.explanations import after_timeout  # Most programs never come here.

            why = after_timeout(late, timeout or 0)
            raise GetTimeoutError(f"get() timed out after {timeout} seconds, waiting for {late}. {why}")


def _is_inherited(ref: object) -> bool:
    return type(ref) is ObjectRef and ref._client.inherited


def _get_one_by_one(refs: list[Any], timeout: float | None) -> list[Any]:
    """In a forked child, whose own references and its parent's have different clients."""
    began = time.monotonic()
    return [get(ref, timeout=timeout and max(0.0, began + timeout - time.monotonic())) for ref in refs]


def _wait_with_streams(
    waitables: Any, num_returns: int, timeout: float | None, fetch_local: bool
) -> tuple[list[Any], list[Any]]:
    began = time.monotonic()
    refs = _stand_ins(waitables)
    if not refs:
        return [], []
    done = wait(refs, num_returns=num_returns, timeout=timeout, fetch_local=fetch_local)[0]
    if fetch_local and refs[0]._client.values.blobs.may_be_remote:  # Items that came since are yet to fetch.
        refs = _stand_ins(waitables)
        left = timeout and max(0.0, began + timeout - time.monotonic())
        done = wait(refs, num_returns=num_returns, timeout=left)[0]
    ready = set(map(id, done))
    pairs = list(zip(waitables, refs, strict=True))
    return [item for item, ref in pairs if id(ref) in ready], [
        item for item, ref in pairs if id(ref) not in ready
    ]


def _stand_ins(waitables: Any) -> list[ObjectRef[Any]]:
    if isinstance(waitables, list | tuple):
        waitables = [each._stand_in() if isinstance(each, ObjectRefGenerator) else each for each in waitables]
    return survey(waitables, "wait", distinct=True)[0]


def survey(given: Any, function: str, distinct: bool) -> tuple[list[ObjectRef[Any]], Client | None, int]:
    """The references as a list, their client if there are any, and how many are ready."""
    if not isinstance(given, list | tuple):
        takes = "a list of references" if distinct else "a reference or a list of them"
        raise (TypeError if distinct else ValueError)(
            f"{function}() takes {takes}, not {type(given).__name__}."
        )
    refs = list(given)
    if not refs:
        return refs, None, 0
    ready = count_ready(refs, getattr(refs[0], "_client", None), distinct)
    if ready < 0 and not distinct and any(hasattr(ref, "_aliquot_result") for ref in refs):
        return survey([getattr(ref, "_aliquot_result", ref) for ref in refs], function, distinct)
    if ready < 0:
        _refuse(refs, function)
    return refs, refs[0]._client, ready


def _refuse(refs: list[Any], function: str) -> NoReturn:
    for position, ref in enumerate(refs):
        if type(ref) is not ObjectRef:
            raise TypeError(
                f"{function}() takes references, but item {position} is {type(ref).__name__}. "
                f"Pass what .remote() or put() returned, in one flat list."
            )
        if ref._client is not refs[0]._client:
            raise ValueError(
                f"{function}() was given references from both before and after a shutdown() or a fork()."
            )
    raise ValueError(f"{function}() was given the same reference twice. Give each once.")


def _seconds(timeout: float | None) -> float:
    if timeout is None:
        return -1
    if not (hasattr(timeout, "__float__") and timeout >= 0):
        raise ValueError(f"timeout is {timeout!r}, but must be None, or a number of seconds from 0 up.")
    return timeout
