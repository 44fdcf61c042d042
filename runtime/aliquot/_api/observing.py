"""Why something waits, and what ran where."""

from __future__ import annotations

import json
import os
from typing import Any

from aliquot._api.calls.handles import ActorHandle
from aliquot._api.options.group import PlacementGroup
from aliquot._client import current
from aliquot._client.shell.generator import ObjectRefGenerator
from aliquot._core import ObjectRef

# Every worker loads this module and few use it, so `_observe` is imported at the first call.


def explain(subject: ObjectRef[Any] | ObjectRefGenerator[Any] | ActorHandle[Any] | PlacementGroup) -> str:
    """Say why a reference is not ready, or an actor or a placement group has not started, and what to do.

    The answer is for people, and its wording may change. Programs can use `util.state`.
    """
    from aliquot._observe import explanations
    from aliquot._observe.observer import Observer

    subject = getattr(subject, "_aliquot_result", subject)  # A compiled graph's.
    if isinstance(subject, ObjectRefGenerator):
        subject = subject.completed()
    if isinstance(subject, ObjectRef):
        return explanations.of_reference(Observer(subject._client), subject)
    if isinstance(subject, ActorHandle):
        client, id = subject._aliquot_ref._client, int(subject._actor_id)
    elif isinstance(subject, PlacementGroup):
        client, id = subject._bound(current.client()), int(subject.id)
    else:
        raise TypeError(
            f"explain() takes one reference, actor handle or placement group, not {type(subject).__name__}."
        )
    client.report_exactly()
    return explanations.of_id(Observer(client), id)


def timeline(filename: str | os.PathLike[str] | None = None) -> list[dict[str, Any]] | None:
    """Write the recent calls as a trace for Perfetto, with a track for each GPU; or return its events."""
    from aliquot._observe.calls import read_history
    from aliquot._observe.observer import observing, warn_of_silence
    from aliquot._observe.trace import trace_events

    with observing() as observer:
        history = read_history(observer)
    warn_of_silence(len(history.silent_nodes))
    events = trace_events(history)
    if filename is None:
        return events
    with open(filename, "w") as file:
        json.dump(events, file)
    return None
