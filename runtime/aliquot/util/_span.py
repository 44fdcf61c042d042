"""Named stretches of a program's own code, for the timeline."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from aliquot._observe import recording


@contextmanager
def span(name: str, details: Mapping[str, object] | None = None) -> Iterator[None]:
    """Show the code inside this `with` block, or a decorated function, as a slice in `timeline()`.

    Args:
        name: The slice's title.
        details: What to show beside it. The values are turned into strings.
    """
    shown, start = {str(key): str(value) for key, value in (details or {}).items()}, time.time()
    try:
        yield
    finally:
        recording.add_span((str(name), start, time.time(), shown))
