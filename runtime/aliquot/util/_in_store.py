"""Arrays that are built where they will be read."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

from aliquot._client import current

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_WORTH_A_MAPPING = 1 << 20  # Bytes. Less is quicker to copy.
_LARGEST = 1 << 62


def empty_in_store(shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float) -> NDArray[Any]:
    """Like `numpy.empty`, but in the object store, so that the array is not copied when it is first sent.

    Fill it, and then return it, `put` it or pass it to a call, alone or inside a container. Views of it
    count too, such as `torch.from_numpy(array)`. What is written to it afterwards stays in this process.

    Args:
        shape: A length, or one for each dimension.
        dtype: The type of its items, which cannot be Python objects.

    Raises:
        TypeError: `dtype` holds Python objects, or a length is not an integer.
        ValueError: A length is negative, or the array could not be addressed.
        OutOfDiskError: There is no room for it, in memory or on disk.
    """
    import numpy

    lengths = tuple(map(operator.index, numpy.ravel(shape)))  # type: ignore[arg-type]
    item = numpy.dtype(dtype)
    if item.hasobject:
        raise TypeError(
            f"The store cannot hold an array of {item}, whose items are pointers. Use numpy.empty."
        )
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape is {shape!r}, but no length can be negative.")
    if (size := math.prod(lengths) * item.itemsize) < _WORTH_A_MAPPING:
        return numpy.empty(lengths, item)
    if size > _LARGEST:
        raise ValueError(f"shape is {shape!r}, which is more than any machine can address.")
    memory = (current.context or current.require()).client.values.blobs.draft(size)
    return numpy.ndarray(lengths, item, memoryview(memory))
