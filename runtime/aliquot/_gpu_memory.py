"""Amounts of GPU memory: from what a user writes to the ledger's units, and back."""

import re
from collections.abc import Mapping
from numbers import Real

from aliquot._core import GPU_MEMORY, MAX_AMOUNT, WHOLE, to_gpu_units, to_units

OPTION = "gpu_memory"
SMALLEST = 1 << 20  # A smaller number was not meant as bytes.

_SIZE = r"(?i)(\d{1,20})(?:\.(\d{1,20}))? ?(?:([KMGT])(i?))?B?"


def read_size(text: str) -> int | None:
    """The bytes in "20GiB" or "1.5 GB", rounded up; None if the text is no size."""
    found = re.fullmatch(_SIZE, text.strip(), re.ASCII)
    if not found:
        return None
    whole, decimals, prefix, binary = found.groups("")
    unit = (1024 if binary else 1000) ** ("KMGT".index(prefix.upper()) + 1) if prefix else 1
    return -(-int(whole + decimals) * unit // 10 ** len(decimals))


def to_bytes(value: object, what: str) -> int:
    """Convert a number of bytes, or a size such as "20GiB". `what` names it in the error."""
    if isinstance(value, str):
        count = read_size(value)
        if count is None:
            raise ValueError(f"{what} is {value!r}, which is not a size. Write it like '20GiB' or '500MB'.")
    elif isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number of bytes or a size such as '20GiB', not {value!r}.")
    else:
        count = -(-to_units(value, what) // WHOLE)
    if 0 < count < SMALLEST:
        raise ValueError(
            f"{what} is {value!r}, which is only {count:,} byte(s). Give at least 1 MiB, as in '20GiB'. "
            f"For a fraction of a device, use num_gpus."
        )
    if count > MAX_AMOUNT:
        raise ValueError(f"{what} is {value!r}, but the largest amount is {MAX_AMOUNT:,} bytes.")
    return count


def device_sizes(value: object, what: str) -> tuple[int, ...]:
    """A node's setting: one size for all its GPUs, or a list with one for each."""
    listed = value if isinstance(value, list | tuple) else [value]
    sizes = tuple(to_bytes(each, what) for each in listed)
    if not sizes or 0 in sizes:
        raise ValueError(f"{what} is {value!r}. Give each GPU a size such as '24GiB', or leave it out.")
    return sizes


def request_for(count: int) -> dict[str, int]:
    """The amounts that ask the ledger for so many bytes of one device."""
    return {"GPU": 1, GPU_MEMORY: count * WHOLE} if count else {}


def as_asked(amounts: Mapping[str, int]) -> dict[str, int]:
    """Without the one unit of GPU that marks a request in bytes as GPU work."""
    is_in_bytes = GPU_MEMORY in amounts and amounts.get("GPU") == 1
    return {name: units for name, units in amounts.items() if not (is_in_bytes and name == "GPU")}


def bundle_units(bundle: Mapping[str, object], what: str, is_custom: bool = False) -> dict[str, int]:
    """Convert a user's `{name: amount}`, leaving out zeros.

    Programs written for Ray often have a custom resource named "gpu_memory". A number keeps that meaning
    if `is_custom`, or if it is too small to be bytes.
    """
    size = bundle.get(OPTION, 0)
    is_size = not isinstance(size, Real) or not (is_custom or float(size) < SMALLEST)
    units = {
        name: (to_gpu_units if name == "GPU" else to_units)(amount, f"{what}[{name!r}]")
        for name, amount in bundle.items()
        if not (is_size and name == OPTION)
    }
    if GPU_MEMORY in units:
        raise ValueError(f"{what} names {GPU_MEMORY!r}. Write {OPTION!r}.")
    if is_size and (count := to_bytes(size, f"{what}[{OPTION!r}]")):
        if units.get("GPU"):
            raise ValueError(f"{what} has both 'GPU' and {OPTION!r}, which each ask for a share. Keep one.")
        units |= request_for(count)
    return {name: amount for name, amount in units.items() if amount}
