"""Guess the name that a user meant."""

from collections.abc import Iterable


def hint(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists the public ones if none is near."""
    import difflib

    names = sorted(known)
    if nearest := difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.6):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from {', '.join(name for name in names if not name.startswith('_'))}."
