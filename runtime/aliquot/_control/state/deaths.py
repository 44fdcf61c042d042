"""What has died without being asked to, with the last lines that it printed. The oldest record goes first."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from typing import Any

MOST_DEATHS = 1000
LAST_LINES = 30
LONGEST_LAST_LINE = 500

Row = dict[str, Any]
Line = tuple[int, str]  # Its stream, and its text.


class Deaths:
    """Last lines are kept for each worker, because another's flood would push them out of the history."""

    def __init__(self) -> None:
        self.rows: OrderedDict[Hashable, Row] = OrderedDict()  # Newest last.
        self._last_lines: dict[int, deque[Line]] = {}

    def note_output(self, worker: int, stream: int, lines: Sequence[str]) -> None:
        if worker not in self._last_lines:
            self._last_lines[worker] = deque(maxlen=LAST_LINES)
        self._last_lines[worker].extend((stream, line[:LONGEST_LAST_LINE]) for line in lines[-LAST_LINES:])

    def take_last_lines(self, worker: int) -> list[Line]:
        return list(self._last_lines.pop(worker, ()))

    def add(self, subject: Hashable, row: Row) -> None:
        """What dies again and again has one row, for its latest death, so that it crowds out nothing else."""
        earlier = self.rows.pop(subject, None)
        self.rows[subject] = row | {"times": earlier["times"] + 1 if earlier else 1}
        if len(self.rows) > MOST_DEATHS:
            self.rows.popitem(last=False)
