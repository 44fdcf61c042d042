"""What `.remote()` returns for a generator."""

from __future__ import annotations

from typing import Generic, NoReturn, TypeVar

from aliquot._client.state.streams import Stream
from aliquot._core import ObjectRef

T_co = TypeVar("T_co", covariant=True)


class ObjectRefGenerator(Generic[T_co]):
    """Yields a reference for each value that a remote generator yields, in `for` or `async for`.

    If the generator raises, the last reference carries the error.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream, self._client = stream, stream.completed._client

    def __iter__(self) -> ObjectRefGenerator[T_co]:
        return self

    def __next__(self) -> ObjectRef[T_co]:
        while (item := self._take(StopIteration)) is None:
            self._client.waiting.block([self._signal()], 1, -1, False)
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
            return self._stream.completed._done and not self._stream.items

    def __reduce__(self) -> NoReturn:
        raise TypeError("A stream is read only where it was started. Pass on the references that it yields.")

    def __del__(self) -> None:
        self._client.defer(self._stream.abandon)

    def _signal(self) -> ObjectRef[None]:
        with self._client.lock:
            return self._stream.signal()

    def _take(self, at_end: type[Exception]) -> ObjectRef[T_co] | None:
        stream = self._stream
        with self._client.lock:
            if stream.items:
                return stream.take()
            if stream.completed._done:
                raise at_end
        return None
