"""Values to bytes and back: cloudpickle, with large buffers kept out of the stream."""

from __future__ import annotations

import pickle
import types
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle

from aliquot._store import arrays, unpicklable
from aliquot._store.layout import Chunk, Pickled, unpack
from aliquot.exceptions import RayError

__all__ = ["INLINE_LIMIT", "Pickled", "deregister_serializer", "dumps", "loads", "register_serializer"]

INLINE_LIMIT = 100 * 1024
_TINY_BUFFER = 512  # Cheaper to copy than to keep track of, however many there are.
_REUSE_LIMIT = 2048  # A longer stream may have grown the pickler's memo, which is slow to clear.
_PICKLED_NATIVELY = (type(None), bool, int, float, str, bytes, bytearray, tuple, list, dict, set, frozenset)

T = TypeVar("T")

_custom: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}
_idle: list[_Pickler] = []  # Popping one makes it the caller's alone, in any thread and at any depth.
_dump = pickle.Pickler.dump
_cloudpickle_reduce = cloudpickle.Pickler.reducer_override


class _Pickler(cloudpickle.Pickler):
    def __init__(self) -> None:
        self.stream: list[Chunk] = []  # pickle hands over a large `bytes` as it is, uncopied.
        self.buffers = arrays.Buffers(in_band_budget=INLINE_LIMIT, always_in_band=_TINY_BUFFER)
        self.latest: object = None
        sink = types.SimpleNamespace(write=self.stream.append)
        super().__init__(sink, protocol=5, buffer_callback=self.buffers.offer)

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        cls = type(value)
        if _custom and cls in _custom:
            serializer, deserializer = _custom[cls]
            return deserializer, (serializer(value),)
        reducer = arrays.REDUCERS.get(cls.__name__)
        if reducer is not None and cls.__module__ == reducer[0]:
            return reducer[1](value, self.buffers)
        if id(value) in arrays.IMPORTABLE:
            return NotImplemented
        if cls is types.CodeType:
            return _reduce_code(value)
        return _cloudpickle_reduce(self, value)


def _reduce_code(code: types.CodeType) -> tuple[Any, tuple[Any, ...]]:
    """cloudpickle 3.1.3 blanks the file name, without which a traceback shows neither file nor source."""
    make, fields = cloudpickle.Pickler.dispatch_table[types.CodeType](code)
    return make, tuple(code.co_filename if type(f) is str and f == "<dynamic-code>" else f for f in fields)


def dumps(value: object) -> bytes | Pickled:
    """Pickle `value`: as bytes if it fits `INLINE_LIMIT`, else ready to be written to the arena."""
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    try:
        _dump(pickler, value)
    except (MemoryError, RayError):
        raise
    except Exception as error:
        raise TypeError(unpicklable.describe(value, pickler.latest, error)) from error
    stream = pickler.stream
    if len(stream) > 1 or pickler.buffers.out_of_band:
        return _assemble(stream, pickler.buffers.finish())
    data = stream.pop()
    assert type(data) is bytes
    if len(data) > INLINE_LIMIT:
        return Pickled([data], [])
    if len(data) - pickler.buffers.in_band <= _REUSE_LIMIT:
        pickler.clear_memo()
        if pickler.latest is not None or pickler.buffers.in_band:
            pickler.latest = None
            pickler.globals_ref.clear()
            pickler.buffers.clear()
        _idle.append(pickler)
    return data


def _assemble(stream: list[Chunk], buffers: list[tuple[memoryview, bool]]) -> bytes | Pickled:
    chunks = [chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else chunk for chunk in stream]
    if not buffers and sum(map(len, chunks)) <= INLINE_LIMIT:
        return b"".join(chunks)
    pickled = Pickled(chunks, buffers)
    return pickled.tobytes() if pickled.size <= INLINE_LIMIT else pickled


def dumps_to_bytes(value: object) -> bytes:
    """Pickle `value` as bytes that `loads` accepts, whatever its size."""
    data = dumps(value)
    return data if isinstance(data, bytes) else data.tobytes()


def loads(data: bytes) -> Any:
    return pickle.loads(data) if data[0] == 0x80 else unpack(memoryview(data))


def register_serializer(
    cls: type[T], *, serializer: Callable[[T], Any], deserializer: Callable[[Any], T]
) -> None:
    """Send instances of exactly `cls` from this process as `serializer(instance)`.

    The receiver calls `deserializer` on that, and needs no registration of its own.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_serializer takes a class, not {cls!r}. Pass type(value).")
    if cls in _PICKLED_NATIVELY:
        raise TypeError(f"How {cls.__name__} is pickled cannot be changed. Register a class that wraps it.")
    for name, function in (("serializer", serializer), ("deserializer", deserializer)):
        if not callable(function):
            raise TypeError(f"{name} must be a function of one argument, not {function!r}.")
    _custom[cls] = serializer, deserializer


def deregister_serializer(cls: type) -> None:
    """Pickle `cls` the ordinary way again. A class with no serializer is left as it is."""
    _custom.pop(cls, None)
