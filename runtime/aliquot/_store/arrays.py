"""Reducers that let NumPy arrays, torch tensors and Arrow tables be read without a copy.

They are found by class name, so a library is touched only once the program has made one of its values.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

from aliquot._core import Region
from aliquot._store import tensors
from aliquot._store.buffers import Buffers
from aliquot._store.layout import INLINE_LIMIT, Chunk

_dtype_names: dict[int, str] = {}  # By id, of NumPy's built-in dtypes, which live for ever.


def _reduce_array(array: Any, buffers: Buffers) -> Any:
    dtype, size = array.dtype, array.nbytes
    name = _dtype_names.get(id(dtype))
    if name is None:
        if dtype.hasobject or not dtype.itemsize:
            return NotImplemented
        if dtype.isbuiltin == 1:
            name = _dtype_names[id(dtype)] = dtype.str
    order = "F" if array.ndim > 1 and array.flags.fnc else "C"
    if buffers.admit(size):
        return _load_copy, (array.shape, name or dtype, array.tobytes(order), order)
    flat = array.ravel(order)
    if size <= INLINE_LIMIT and not flat.flags.writeable:  # pickle would pass that on to the reader.
        flat = flat.copy()
    # As plain bytes, because dates and the like have no buffer format.
    return _load_view, (array.shape, name or dtype, PickleBuffer(flat.view("u1")), order)


def _load_copy(shape: tuple[int, ...], dtype: Any, data: bytes, order: str) -> Any:
    return _ndarray()(shape, dtype, Region.copy_of(data), 0, None, order)


def _load_view(shape: tuple[int, ...], dtype: Any, data: Chunk, order: str) -> Any:
    return _ndarray()(shape, dtype, data, 0, None, order)


@functools.cache
def _ndarray() -> Any:
    import numpy

    return numpy.ndarray


def _reduce_table(table: Any, buffers: Buffers) -> Any:
    """Arrow's own pickling needs no copy, but sends all of the table that a slice was cut from."""
    pyarrow = sys.modules["pyarrow"]
    try:
        if table.nbytes * 2 >= table.get_total_buffer_size():
            return NotImplemented
        sink = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
    except pyarrow.ArrowException:
        return NotImplemented
    extended = any(isinstance(field.type, pyarrow.BaseExtensionType) for field in table.schema)
    # The stream format forgets an extension type that the reader has not registered.
    return NotImplemented if extended else (_load_table, (sink.getvalue(),))


def _load_table(data: Any) -> Any:
    import pyarrow

    return pyarrow.ipc.open_stream(data).read_all()


# Class name -> (its module, its reducer).
REDUCERS: dict[str, tuple[str, Callable[[Any, Buffers], Any]]] = {
    "ndarray": ("numpy", _reduce_array),
    "Tensor": ("torch", tensors.reduce_tensor),
    "Table": ("pyarrow.lib", _reduce_table),
}

LOADERS: tuple[object, ...] = (_load_copy, _load_view, _load_table, tensors.load_storage, tensors.load_tensor)
