"""What `.remote()` returns for a generator."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, NoReturn, TypeVar

from aliquot._client.state.streams import Stream
from aliquot._core import Finalizer, ObjectRef

T_co = TypeVar("T_co", covariant=True)


class ObjectRefGenerator(Generic[T_co]):
    """Yields a reference for each value that a remote generator yields, in `for` or `async for`.

    If the generator raises, the last reference carries the error. A stream can be passed to a task or an
    actor. Each copy then yields every item that had not been taken, for as long as the process that
    started the stream lives.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream, self._client = stream, stream.completed._client
        self._finalizer = Finalizer(self._client.defer, stream.abandon)

    def __iter__(self) -> ObjectRefGenerator[T_co]:
        return self

    def __next__(self) -> ObjectRef[T_co]:
        while (item := self._take(StopIteration)) is None:
            self._wait(-1)
        return item

    def __aiter__(self) -> ObjectRefGenerator[T_co]:
        return self

    async def __anext__(self) -> ObjectRef[T_co]:
        while (item := self._take(StopAsyncIteration)) is None:
            await self._signal()
        return item

    def completed(self) -> ObjectRef[None]:
        """A reference that resolves when the generator ends, with its error if it raised."""
        return self._stream.completed

    def next_ready(self) -> bool:
        """Whether an item can be taken without waiting."""
        return bool(self._stream.items)

    def is_finished(self) -> bool:
        """Whether the generator has ended and every item was taken."""
        with self._client.lock:
            return self._stream.is_finished()

    # The rest of what makes a generator. Like Ray's, it takes nothing in: `cancel` is the way to stop it.

    def send(self, value: object) -> NoReturn:
        """Not supported: raises NotImplementedError. Use `next(stream)`."""
        raise NotImplementedError("A remote generator takes no values. Use next(stream).")

    def throw(self, kind: Any, error: object = None, traceback: TracebackType | None = None) -> NoReturn:
        """Not supported: raises NotImplementedError. Use `cancel(stream)`."""
        raise NotImplementedError("A remote generator takes no exceptions. To stop it, use cancel(stream).")

    def close(self) -> None:
        """Stop reading, as dropping the stream does. The generator goes on, unless it is cancelled."""
        with self._client.lock:
            self._stream.abandon()

    async def asend(self, value: object) -> NoReturn:
        """As `send`."""
        self.send(value)

    async def athrow(
        self, kind: Any, error: object = None, traceback: TracebackType | None = None
    ) -> NoReturn:
        """As `throw`."""
        self.throw(kind)

    async def aclose(self) -> None:
        """As `close`."""
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if self._stream.is_paced:
            raise TypeError(
                "A stream with _generator_backpressure_num_objects is read only where it was started. "
                "Leave that option out, or pass on the references that the stream yields."
            )
        with self._client.lock:
            return _follow, (self._stream.completed, self._stream.hand_on())

    def _next_sync(self, timeout_s: float | None = None) -> ObjectRef[T_co]:
        """The next item, or a nil reference if none comes in time. Ray's libraries call this."""
        self._wait(-1 if timeout_s is None else timeout_s)
        return self._take(StopIteration) or ObjectRef.nil()

    async def _next_async(self, timeout_s: float | None = None) -> ObjectRef[T_co]:
        import asyncio

        await asyncio.wait([self._signal().as_future()], timeout=timeout_s)
        return self._take(StopAsyncIteration) or ObjectRef.nil()

    def _signal(self) -> ObjectRef[None]:
        with self._client.lock:
            return self._stream.signal()

    def _stand_in(self) -> ObjectRef[Any]:
        """What `wait` waits for in this stream's place."""
        with self._client.lock:
            return self._stream.items[0] if self._stream.items else self._stream.signal()

    def _wait(self, timeout: float) -> None:
        self._client.waiting.block([self._signal()], 1, timeout, False)

    def _take(self, at_end: type[Exception]) -> ObjectRef[T_co] | None:
        stream, client, item = self._stream, self._client, None
        try:
            with client.lock:
                if stream.items:
                    item = stream.take()
                elif stream.is_finished():
                    raise at_end
                elif client.inherited:
                    client.requests.raise_if_failed()
        except BaseException:
            if item is not None:  # The handler of a signal that was held back has raised.
                stream.put_back(item)
            raise
        return item


def _follow(completed: ObjectRef[None], cell: ObjectRef[Any]) -> ObjectRefGenerator[Any]:
    client = cell._client
    with client.lock:
        stream = Stream(client.lock, client.references, completed)
        stream.follow(cell)
        return ObjectRefGenerator(stream)
