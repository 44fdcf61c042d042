"""Values to bytes and back: cloudpickle, with large buffers kept out of the stream."""

from __future__ import annotations

import pickle
import sys
import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle

from aliquot._core import INLINE_LIMIT, Buffers, Pickled, pack_plain
from aliquot._core import unpack as loads
from aliquot._runtime_env.driver_code import late_folders, reduce_with_folder
from aliquot._store import arrays, unpicklable
from aliquot._store.serializers import deregister_serializer, register_serializer, registered
from aliquot.exceptions import RayError

__all__ = ["INLINE_LIMIT", "Pickled", "deregister_serializer", "dumps", "loads", "register_serializer"]

_idle: list[_Pickler] = []  # Popping one makes it the caller's alone, in any thread and at any depth.
_dump = pickle.Pickler.dump
_cloudpickle_reduce = cloudpickle.Pickler.reducer_override
_cloudpickle_reduce_code = cloudpickle.Pickler.dispatch_table[types.CodeType]


class _Pickler(cloudpickle.Pickler):
    def __init__(self) -> None:
        # With no cycle, a pickler that has failed lets go of its value at once.
        weak_self: Any = weakref.proxy(self)
        self.buffers = Buffers(partial(_Pickler._reduce_other, weak_self))
        self.reducer_override = self.buffers.reduce
        super().__init__(self.buffers, protocol=5, buffer_callback=self.buffers.offer)

    def _reduce_other(self, value: Any) -> Any:
        cls = type(value)
        if id(value) in _IMPORTABLE:
            return NotImplemented
        if registered and cls in registered:
            return registered[cls].reduce(value)
        if (reducer := arrays.find_reducer(cls)) is not None:
            return reducer(value, self.buffers)
        if cls is types.CodeType:
            return reduce_code(value)
        if cls is _EndOfCaptures:
            self.buffers.capturing -= 1
            return tuple, ()
        try:
            reduced = _cloudpickle_reduce(self, value)
        except NameError:
            if sys.version_info < (3, 14) or cls is not types.FunctionType:
                raise
            reduced = self._reduce_with_annotations_as_text(value)
        if reduced is NotImplemented:
            return reduce_with_folder(value) if late_folders else reduced
        if len(reduced) < 6:
            return reduced
        # A function or a class that is sent by value. Its state is what it captures, and is pickled last.
        make, arguments, state, _, _, set_state = reduced
        self.buffers.capturing += 1
        return make, arguments, (set_state, state, _EndOfCaptures()), None, None, _set_captures

    def _reduce_with_annotations_as_text(self, function: Any) -> Any:
        """cloudpickle evaluates lazy annotations, which may name what only type checkers import."""
        import annotationlib  # type: ignore[import-not-found, unused-ignore]

        annotate = function.__annotate__
        function.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
        try:
            return _cloudpickle_reduce(self, function)
        finally:
            function.__annotate__ = annotate


class _EndOfCaptures:
    """Tells the pickler that it has come to the end of a function's or a class's state."""


def _set_captures(target: object, wrapped: tuple[Callable[[object, object], None], object, object]) -> None:
    set_state, state, _ = wrapped
    set_state(target, state)


# cloudpickle would otherwise look these up for every value.
_IMPORTABLE = frozenset(map(id, (*arrays.LOADERS, _set_captures, tuple)))


def reduce_code(code: types.CodeType) -> tuple[Any, tuple[Any, ...]]:
    """cloudpickle 3.1.3 blanks the file name, without which a traceback shows neither file nor source."""
    make, fields = _cloudpickle_reduce_code(code)
    return make, tuple(code.co_filename if type(f) is str and f == "<dynamic-code>" else f for f in fields)


def dumps(value: object) -> bytes | Pickled:
    """Pickle `value`: as bytes if it fits `INLINE_LIMIT`, else ready to be written to the arena."""
    if (data := pack_plain(value)) is not None:
        return data
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    try:
        _dump(pickler, value)
    except (MemoryError, RayError):
        raise
    except Exception as error:
        if unpicklable.is_from_signal_handler(error):
            raise
        raise TypeError(unpicklable.describe(value, pickler.buffers.latest, error)) from error
    data = pickler.buffers.finish()
    pickler.memo = {}  # Clearing it would take as long as the longest value that it ever had.
    pickler.globals_ref.clear()
    _idle.append(pickler)
    return data


def dumps_to_bytes(value: object) -> bytes:
    """Pickle `value` as bytes that `loads` accepts, whatever its size."""
    data = dumps(value)
    return data if isinstance(data, bytes) else data.tobytes()
