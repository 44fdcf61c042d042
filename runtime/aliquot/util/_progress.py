"""A progress bar that says why, when it stands still."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

from rich.console import Console, RenderableType
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from aliquot._api.objects import survey
from aliquot._core import ObjectRef
from aliquot._observe import explanations
from aliquot._observe.observer import Observer
from aliquot._wording import printable

REDRAW_SECONDS = 0.1
STALL_SECONDS = 2.0

T = TypeVar("T")


class _Bar(Progress):
    note = ""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        if self.note:
            yield Text(printable(self.note), "dim")


def progress(refs: Iterable[ObjectRef[T]], description: str = "") -> list[ObjectRef[T]]:
    """Draw a bar on stderr until every reference is ready or has failed, then return them, in order.

    While the bar stands still, it says why. `get(progress(refs))` gives the values.
    """
    if isinstance(refs, ObjectRef):
        raise TypeError("progress() takes a list of references. For one, write progress([ref]).")
    listed = survey(list(refs), "progress", distinct=False)[0]
    if listed:
        _show(listed, description)
    return listed


def _show(refs: list[ObjectRef[Any]], description: str) -> None:
    times, client = Counter(refs), refs[0]._client
    bar = _Bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[failures]}", "red"),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=Console().is_terminal,  # Or what the program pipes elsewhere would go to stderr.
    )
    row = bar.add_task(printable(description), total=len(refs), failures="")
    pending, failed, explain_at = list(times), 0, time.monotonic() + STALL_SECONDS
    with bar:
        while pending:
            client.waiting.block(pending, len(pending), REDRAW_SECONDS, False)
            done: list[ObjectRef[Any]] = []
            before, pending = pending, []
            for ref in before:
                (done if ref._done else pending).append(ref)
            failed += sum(times[ref] for ref in done if ref._failed)
            if done or time.monotonic() > explain_at:
                bar.note = "" if done else explanations.of_reference(Observer(client), pending[0])
                explain_at = time.monotonic() + STALL_SECONDS
            advance = sum(times[ref] for ref in done)
            bar.update(row, advance=advance, failures=f"{failed} failed" if failed else "", refresh=True)
