"""Reducers that let NumPy arrays, torch tensors and Arrow tables be read without a copy.

They are found by class name, so a library is touched only once the program has made one of its values.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from aliquot._core import Buffers
from aliquot._store import tensors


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
    "ndarray": ("numpy", lambda array, buffers: buffers.reduce_array(array)),
    "Tensor": ("torch", tensors.reduce_tensor),
    "Table": ("pyarrow.lib", _reduce_table),
}

LOADERS: tuple[object, ...] = (_load_table, tensors.load_storage, tensors.load_tensor)
