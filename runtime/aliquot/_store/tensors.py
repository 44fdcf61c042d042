"""CPU torch tensors, written once and read in place."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

from aliquot._core import Buffers, Region
from aliquot._store.layout import ALIGNMENT, Chunk

_STORAGE_WORDS = 11  # No c10::StorageImpl is shorter, and the fields that we look for lie within these.


class _Layout(NamedTuple):
    """Where a c10::StorageImpl has the two fields that resizing needs."""

    resizable_byte: int
    allocator_word: int
    allocator: int  # That of an ordinary storage.


class Span:
    """The part of a torch storage that the tensors of one value use.

    They share it again when loaded, and a small slice of a large tensor does not take the rest along.
    """

    def __init__(self, storage: Any, address: int, size: int, buffers: Buffers, is_all_used: bool) -> None:
        self._view = memoryview(Region.borrow(address, size, storage))
        self._start, self._end = size, 0
        self._arguments: tuple[Any, ...]
        if buffers.admit(size):
            self._arguments = (bytearray(self._view),)
        elif is_all_used:
            self._arguments = (buffers.defer(self._span),)
        else:
            self._arguments = (buffers.defer(self._span), buffers.defer(self._span_start))

    def include(self, start: int, end: int) -> None:
        if start < self._start:
            self._start = start - start % ALIGNMENT
        if end > self._end:
            self._end = end

    def _span(self) -> memoryview:
        return self._view[self._start : self._end]

    def _span_start(self) -> memoryview:
        return memoryview(self._start.to_bytes(8, "little"))

    def reduce(self, buffers: Buffers) -> tuple[Any, ...]:
        arguments, self._arguments = self._arguments, ()  # Leaves no cycle to keep the storage alive.
        return load_span, arguments


def reduce_tensor(tensor: Any, buffers: Buffers) -> Any:
    plain = tensor.is_cpu and tensor.layout is sys.modules["torch"].strided and not vars(tensor)
    if not plain or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return NotImplemented
    if not (count := tensor.numel()):
        return NotImplemented
    shape, strides, width = tuple(tensor.shape), tensor.stride(), tensor.element_size()
    if not tensor.is_contiguous():
        count = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    start = tensor.storage_offset() * width
    if (span := _span_of(tensor.untyped_storage(), start, start + count * width, buffers)) is None:
        return NotImplemented
    return load_tensor, (span, _name_of(tensor.dtype), start, shape, strides, tensor.requires_grad)


def reduce_storage(storage: Any, buffers: Buffers) -> Any:
    """What torch's own pickling makes of the other tensors: subclasses, and those that have attributes."""
    untyped = getattr(storage, "_untyped_storage", None)  # `untyped()` warns that the class is deprecated.
    if untyped is None or untyped.device.type != "cpu":
        return NotImplemented
    if (span := _span_of(untyped, 0, untyped.nbytes(), buffers)) is None:
        return NotImplemented
    return load_storage, (span, _name_of(storage.dtype))


@functools.cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _span_of(storage: Any, start: int, end: int, buffers: Buffers) -> Span | None:
    key = address, size = storage.data_ptr(), storage.nbytes()
    if not address or not 0 < end <= size:  # Its memory was taken away, as sharded training does.
        return None
    if (span := buffers.storages.get(key)) is None:
        span = buffers.storages[key] = Span(storage, address, size, buffers, end - start == size)
    span.include(start, end)
    return span


def load_span(data: Chunk, start: Chunk = b"") -> tuple[Any, int]:
    import torch

    storage = (
        None if isinstance(data, bytearray) else torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    )
    if storage is None or not _make_resizable(storage):
        # Above 32 KiB, `clone` would wake torch's threads, which then spin for milliseconds.
        storage = torch.empty(len(data), dtype=torch.uint8, device="cpu").untyped_storage()
        memoryview(Region.borrow(storage.data_ptr(), len(data), storage))[:] = data
    return storage, int.from_bytes(start, "little")


def load_storage(span: tuple[Any, int], dtype: str) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=span[0], dtype=getattr(torch, dtype), _internal=True)


def load_tensor(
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


def _make_resizable(storage: Any) -> bool:
    """Let a storage over our memory move to torch's own when it is resized. False if that is not possible.

    torch's C++ can make such a storage, but its Python cannot, so this sets the two fields itself.
    """
    layout = _find_layout()
    if layout is None:
        return False
    fields = _fields_of(storage)
    fields.cast("Q")[layout.allocator_word] = layout.allocator
    fields[layout.resizable_byte] = True
    return True


@functools.cache
def _find_layout() -> _Layout | None:
    """The fields move between releases, so they are found by comparing storages. None on any surprise."""
    import torch

    size = 12_345
    ordinary = [torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage() for _ in range(2)]
    borrowed = torch.frombuffer(bytearray(size), dtype=torch.uint8).untyped_storage()
    if not hasattr(borrowed, "_cdata") or not hasattr(borrowed, "resizable"):
        return None
    first, second, other = (_fields_of(storage).cast("Q").tolist() for storage in (*ordinary, borrowed))
    flags = first.index(size) + 1 if size in first else _STORAGE_WORDS
    pointers = [at for at in range(flags + 1, _STORAGE_WORDS) if first[at] == second[at] != other[at] == 0]
    resizable = 8 * flags + 1
    if len(pointers) != 1 or (_fields_of(ordinary[0])[resizable], _fields_of(borrowed)[resizable]) != (1, 0):
        return None
    _fields_of(borrowed)[resizable] = True
    return _Layout(resizable, pointers[0], first[pointers[0]]) if borrowed.resizable() else None


def _fields_of(storage: Any) -> memoryview:
    return memoryview(Region.borrow(storage._cdata, 8 * _STORAGE_WORDS, storage))
