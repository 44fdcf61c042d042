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
        return load_storage, arguments


def reduce_tensor(tensor: Any, buffers: Buffers) -> Any:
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
    return load_tensor, (storage, dtype, start, shape, strides, tensor.requires_grad)


def load_storage(data: Chunk, start: Chunk = b"") -> tuple[Any, int]:
    import torch

    flat = torch.frombuffer(data, dtype=torch.uint8)
    if isinstance(data, bytearray) or not _make_resizable(flat.untyped_storage()):
        flat = flat.clone()
    return flat.untyped_storage(), int.from_bytes(start, "little")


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
