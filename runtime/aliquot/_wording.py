"""Amounts, lists and places, as they are written for people."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from aliquot._core import GPU_MEMORY, WHOLE, from_units
from aliquot._gpu_memory import OPTION, as_asked

MOST_NAMED = 4
_IN_BYTES = ("memory", "object_store_memory", GPU_MEMORY)


def as_floats(amounts: Mapping[str, int]) -> dict[str, float]:
    asked = as_asked(amounts).items()
    return {OPTION if name == GPU_MEMORY else name: from_units(units) for name, units in asked}


def quantity(resource: str, units: int) -> str:
    """An amount whose resource the sentence has already named."""
    return size(from_units(units)) if resource in _IN_BYTES else f"{from_units(units):.12g}"


def amount(resource: str, units: int) -> str:
    number = quantity(resource, units)
    if resource == "GPU" and 0 < units < WHOLE:
        return f"{number} of one GPU"
    if resource in ("CPU", "GPU"):
        return f"{number} {resource}" + "s" * (units > WHOLE or not units)
    return f"{number} of {resource}" if resource in _IN_BYTES else f"{number} of the resource {resource!r}"


def amounts(pairs: Iterable[tuple[str, int]]) -> str:
    return series([amount(*pair) for pair in as_asked(dict(pairs)).items()]) or "nothing"


def size(count: float) -> str:
    """A number of bytes."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    count, unit = count / 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{count:.0f} {unit}" if count >= 100 else f"{count:.3g} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def series(items: Sequence[str]) -> str:
    """As in "a, b and c", cut short if it is long."""
    if len(items) > MOST_NAMED:
        items = [*items[: MOST_NAMED - 1], f"{len(items) - MOST_NAMED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def node_names(hostnames: Mapping[str, str]) -> dict[str, str]:
    """A short name for each node id: its hostname, and the start of the id where that is ambiguous."""
    times = Counter(hostnames.values())
    return {id: name if times[name] == 1 else f"{name}/{id[:6]}" for id, name in hostnames.items()}


def printable(text: str) -> str:
    """A user's text for a terminal, with its control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 10
        else f"{seconds:.0f} s"
        if seconds < 600
        else f"{seconds / 60:.0f} min"
    )
