"""Reducers that let NumPy arrays, torch tensors and Arrow tables be read without a copy.

They are found by class name, so a library is touched only once the program has made one of its values.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

from aliquot._core import Region
from aliquot._store.layout import ALIGNMENT, Chunk


class Buffers:
    """Decides which buffers of one value stay in its pickle stream, and collects the others."""

    __slots__ = ("_always_in_band", "_budget", "_deferred", "in_band", "out_of_band", "storages")

    def __init__(self, in_band_budget: int, always_in_band: int) -> None:
        self._budget = in_band_budget
        self._always_in_band = always_in_band
        self._deferred: dict[PickleBuffer, Callable[[], memoryview]] = {}
        self.in_band = 0
        self.out_of_band: list[PickleBuffer] = []
        self.storages: dict[tuple[int, int], _Storage] = {}

    def admit(self, size: int) -> bool:
        """Say whether `size` more bytes go in the stream, and count them if so."""
        if size > self._always_in_band and self.in_band + size > self._budget:
            return False
        self.in_band += size
        return True

    def offer(self, buffer: PickleBuffer) -> bool:
        """pickle's `buffer_callback`."""
        if not self._is_deferred(buffer) and self.admit(buffer.raw().nbytes):
            return True
        self.out_of_band.append(buffer)
        return False

    def defer(self, contents: Callable[[], memoryview]) -> PickleBuffer:
        """Stand in for a buffer that is known only when pickling ends. Its reader may write to it."""
        placeholder = PickleBuffer(bytearray())
        self._deferred[placeholder] = contents
        return placeholder

    def _is_deferred(self, buffer: PickleBuffer) -> bool:
        return buffer in self._deferred

    def finish(self) -> list[tuple[memoryview, bool]]:
        buffers = [
            (self._deferred[buffer](), True) if self._is_deferred(buffer) else (buffer.raw(), False)
            for buffer in self.out_of_band
        ]
        self._deferred.clear()
        self.clear()
        return buffers

    def clear(self) -> None:
        self.in_band = 0
        self.storages.clear()


def _reduce_array(array: Any, buffers: Buffers) -> Any:
    dtype = array.dtype
    if dtype.hasobject or not dtype.itemsize:
        return NotImplemented
    IMPORTABLE.add(id(type(array)))
    order = "F" if array.flags.fnc else "C"
    if buffers.admit(array.nbytes):
        data = array.tobytes(order)
    else:  # As plain bytes, because dates and the like have no buffer format.
        data = PickleBuffer(array.ravel(order).view("u1"))
    name = dtype.str if dtype.isbuiltin == 1 else dtype
    if order == "C":
        return type(array), (array.shape, name, data)
    return type(array), (array.shape, name, data, 0, None, order)


class _Storage:
    """The span of a torch storage that the tensors of one value use.

    They share it again when loaded, and a small slice of a large tensor does not take the rest along.
    """

    def __init__(self, storage: Any, buffers: Buffers) -> None:
        self._view = memoryview(Region.borrow(storage.data_ptr(), storage.nbytes(), storage))
        self._start, self._end = len(self._view), 0
        self._arguments: tuple[Any, ...]
        if buffers.admit(len(self._view)):
            self._arguments = (bytearray(self._view),)
        else:
            self._arguments = (buffers.defer(self._span), buffers.defer(self._span_start))

    def include(self, start: int, end: int) -> None:
        self._start = min(self._start, start - start % ALIGNMENT)
        self._end = max(self._end, end)

    def _span(self) -> memoryview:
        return self._view[self._start : self._end]

    def _span_start(self) -> memoryview:
        return memoryview(self._start.to_bytes(8, "little"))

    def __reduce__(self) -> tuple[Any, ...]:
        arguments, self._arguments = self._arguments, ()  # Leaves no cycle to keep the storage alive.
        return _load_storage, arguments


def _reduce_tensor(tensor: Any, buffers: Buffers) -> Any:
    plain = tensor.is_cpu and tensor.layout is sys.modules["torch"].strided and not vars(tensor)
    if not plain or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return NotImplemented
    if not tensor.numel():
        return NotImplemented
    untyped = tensor.untyped_storage()
    key = untyped.data_ptr(), untyped.nbytes()
    shape, strides, width = tuple(tensor.shape), tensor.stride(), tensor.element_size()
    start = tensor.storage_offset() * width
    end = start + width * (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)))
    if not key[0] or end > key[1]:  # Its storage was taken away, as sharded training does.
        return NotImplemented
    if key not in buffers.storages:
        buffers.storages[key] = _Storage(untyped, buffers)
    storage = buffers.storages[key]
    storage.include(start, end)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _load_tensor, (storage, dtype, start, shape, strides, tensor.requires_grad)


def _load_storage(data: Chunk, start: Chunk = b"") -> tuple[Any, int]:
    import torch

    flat = torch.frombuffer(data, dtype=torch.uint8)
    if isinstance(data, bytearray):  # Small, and in torch's own memory it can be resized.
        flat = flat.clone()
    return flat.untyped_storage(), int.from_bytes(start, "little")


def _load_tensor(
    span: tuple[Any, int],
    dtype: str,
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
) -> Any:
    import torch

    storage, span_start = span
    tensor = torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
    tensor.set_(storage, (start - span_start) // tensor.element_size(), shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor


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
    "Tensor": ("torch", _reduce_tensor),
    "Table": ("pyarrow.lib", _reduce_table),
}

# Ids of the callables above, which cloudpickle would otherwise look up for every value.
IMPORTABLE = {id(_load_storage), id(_load_tensor), id(_load_table)}
