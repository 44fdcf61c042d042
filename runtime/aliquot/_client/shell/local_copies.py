"""`wait(fetch_local=True)` on a cluster: a large value is ready once this node has a copy of it."""

from __future__ import annotations

import time
from typing import Any

from aliquot._client.shell.blobs import Blobs
from aliquot._client.shell.waiting import Waiting
from aliquot._client.state.references import Ref
from aliquot._core import split_ready
from aliquot._wire.payloads import blob_in


def wait(
    waiting: Waiting, blobs: Blobs, refs: list[Ref], needed: int, timeout: float, done: int
) -> tuple[list[Any], list[Any]]:
    """`done` of `refs` are resolved already. A negative timeout is none."""
    deadline = time.monotonic() + timeout
    if done < needed:
        waiting.block(refs, needed, timeout, False)
    ready, rest = split_ready(refs, needed)
    if all(_arrival(blobs, ref)._done for ref in ready if type(ref._payload) is tuple):
        return ready, rest
    while True:
        here = [ref for ref in refs if ref._done and _arrival(blobs, ref)._done]
        left = -1 if timeout < 0 else max(0.0, deadline - time.monotonic())
        if len(here) >= needed or left == 0:
            chosen = set(here[:needed])
            return here[:needed], [ref for ref in refs if ref not in chosen]
        waiting.block([_arrival(blobs, ref) for ref in refs], needed, left, False)


def _arrival(blobs: Blobs, ref: Ref) -> Ref:
    """What to wait for next: the reference itself, or the copy of its value, which this starts."""
    blob = blob_in(ref._payload) if ref._done else None
    if blob is None or blob[1] == blobs.node:
        return ref
    if ref._copying is None:
        client = ref._client
        with client.lock:
            copied = ref._copying = client.references.new()
            # The pin ends with its answer. If it failed, `get` says why.
            client.references.when_done(blobs.pin(blob[0]), lambda _: copied._resolve(None))
    return ref._copying
