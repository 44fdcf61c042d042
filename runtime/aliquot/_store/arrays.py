"""Reducers that let NumPy arrays, torch tensors and Arrow tables be read without a copy.

They are found by class name, so a library is touched only once the program has made one of its values.
"""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable
from typing import Any

from aliquot._core import Buffers
from aliquot._store import tensors

Reducer = Callable[[Any, Buffers], Any]

_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__setstate__")


def _reduce_arrow_array(array: Any, buffers: Buffers) -> Any:
    """Arrow's own pickling needs no copy, but sends all that a slice was cut from.

    Tables, batches and columns are pickled as their arrays, so this covers them too.
    """
    pyarrow = sys.modules["pyarrow"]
    if not isinstance(array, pyarrow.Array):
        return NotImplemented
    try:
        half, kind = array.get_total_buffer_size() // 2, array.type
        # `nbytes` takes longer than all the rest of the pickling.
        used = len(array) * kind.bit_width // 8 if pyarrow.types.is_primitive(kind) and half else array.nbytes
        return NotImplemented if used >= half else pyarrow.concat_arrays([array]).__reduce__()
    except pyarrow.ArrowException:
        return NotImplemented


def _reduce_array_subclass(array: Any, buffers: Buffers) -> Any:
    """NumPy would copy it twice. Like such a copy, it arrives writable, and with no attributes."""
    numpy, cls = sys.modules["numpy"], type(array)
    pickles_itself = any(getattr(cls, name) is not getattr(numpy.ndarray, name) for name in _PICKLING_METHODS)
    if pickles_itself or cls in copyreg.dispatch_table:
        return NotImplemented
    reduced = buffers.reduce_array(numpy.asarray(array), stays_writable=True)
    return reduced if reduced is NotImplemented else (load_array_subclass, (cls, *reduced[1]))


def load_array_subclass(cls: Any, *arguments: Any) -> Any:
    import numpy

    return numpy.ndarray.__new__(cls, *arguments)


def find_reducer(cls: type) -> Reducer | None:
    module = cls.__module__
    if module == "pyarrow.lib":
        return _reduce_arrow_array
    if type(module) is str and (reducer := _REDUCERS.get((module, cls.__name__))):
        return reducer
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    return _reduce_array_subclass if ndarray in cls.__mro__ else None


_REDUCERS: dict[tuple[str, str], Reducer] = {
    ("numpy", "ndarray"): lambda array, buffers: buffers.reduce_array(array),
    ("torch", "Tensor"): tensors.reduce_tensor,
    ("torch.storage", "TypedStorage"): tensors.reduce_storage,
    (tensors.__name__, "Span"): tensors.Span.reduce,
}

LOADERS: tuple[object, ...] = (
    load_array_subclass,
    tensors.load_span,
    tensors.load_storage,
    tensors.load_tensor,
)
