"""Making, reading, awaiting and cancelling objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar, overload

from aliquot._client import current
from aliquot._client.client import Client
from aliquot._client.shell.generator import ObjectRefGenerator
from aliquot._core import ObjectRef, count_ready, load_all, split_ready
from aliquot.exceptions import GetTimeoutError

T = TypeVar("T")
Waitable = TypeVar("Waitable", bound=ObjectRef[Any] | ObjectRefGenerator[Any])


def put(value: T, *, _tensor_transport: str | None = None) -> ObjectRef[T]:
    """Store a copy of `value`, for any number of calls to read. Large arrays go to shared memory."""
    if type(value) is ObjectRef:
        raise TypeError("put() was given a reference, which can be passed as it is. To nest it, put([ref]).")
    if _tensor_transport is not None:
        raise ValueError("aliquot does not support _tensor_transport. Send GPU tensors with util.collective.")
    return (current.context or current.require()).client.values.put(value)


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """Return the value of a reference, or the values of a list of them.

    Raises the error of a call that failed, as soon as one has; `GetTimeoutError` after `timeout` seconds.
    """
    if type(object_refs) is ObjectRef:
        if not object_refs._done:
            _wait_for_all(object_refs._client, [object_refs], timeout)
        payload = object_refs._payload
        return payload if type(payload) is not tuple else object_refs._client.values.load(object_refs)
    if isinstance(object_refs, ObjectRefGenerator):
        return object_refs
    refs, client, ready = survey(object_refs, "get", distinct=False)
    if client is None:
        return []
    if ready < len(refs):
        _wait_for_all(client, refs, timeout)
    if client.values.blobs.may_be_remote and not any(ref._failed for ref in refs):
        client.values.blobs.prefetch(ref._payload for ref in refs)
    return load_all(refs, client.values.load)


def wait(
    ray_waitables: Sequence[Waitable],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[Waitable], list[Waitable]]:
    """Wait until `num_returns` of the references are ready, or for `timeout` seconds.

    Returns those that are ready, at most `num_returns`, and the rest, both in their given order. A
    stream is ready when its next item is. Values stay where they are until `get`, whatever `fetch_local`.
    """
    refs: Any = ray_waitables
    first = refs[0] if type(refs) is list and refs else None
    ready = count_ready(refs, first._client, True) if type(first) is ObjectRef else -1
    if ready < 0:
        return _wait_with_streams(refs, num_returns, timeout)
    if not (hasattr(num_returns, "__index__") and 0 < num_returns <= len(refs)):
        raise ValueError(
            f"num_returns is {num_returns!r}, but must be from 1 to the {len(refs)} references given."
        )
    if ready < num_returns:
        refs[0]._client.waiting.block(refs, num_returns, _seconds(timeout), False)
    return split_ready(refs, num_returns)


def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any], *, force: bool = False, recursive: bool = True
) -> None:
    """Cancel the call behind a reference or a stream; `get` then raises `TaskCancelledError`.

    A call that has not begun never runs. A running task gets KeyboardInterrupt, or with `force` its
    worker is killed; an async method gets CancelledError; a running sync method is left to finish.
    With `recursive`, so are the calls that it made.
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


def _wait_with_streams(
    waitables: Any, num_returns: int, timeout: float | None
) -> tuple[list[Any], list[Any]]:
    if isinstance(waitables, list | tuple):
        signals = [item._signal() if isinstance(item, ObjectRefGenerator) else item for item in waitables]
    else:
        signals = waitables
    refs, client, _ = survey(signals, "wait", distinct=True)
    if client is None:
        return [], []
    ready = set(map(id, wait(refs, num_returns=num_returns, timeout=timeout)[0]))
    pairs = list(zip(waitables, refs, strict=True))
    return [item for item, ref in pairs if id(ref) in ready], [
        item for item, ref in pairs if id(ref) not in ready
    ]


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
            raise ValueError(f"{function}() was given references from both before and after a shutdown().")
    raise ValueError(f"{function}() was given the same reference twice. Give each once.")


def _seconds(timeout: float | None) -> float:
    if timeout is None:
        return -1
    if not (hasattr(timeout, "__float__") and timeout >= 0):
        raise ValueError(f"timeout is {timeout!r}, but must be None, or a number of seconds from 0 up.")
    return timeout
