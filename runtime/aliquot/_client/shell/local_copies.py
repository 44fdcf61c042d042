"""`wait(fetch_local=True)` on a cluster: a large value is ready once this node has a copy of it."""

from __future__ import annotations

import time
from typing import Any

from aliquot._client.shell.blobs import Blobs
from aliquot._client.shell.remote_values import arrival
from aliquot._client.shell.waiting import Waiting
from aliquot._client.state.references import Ref
from aliquot._core import split_ready


def wait(
    waiting: Waiting, blobs: Blobs, refs: list[Ref], needed: int, timeout: float, done: int
) -> tuple[list[Any], list[Any]]:
    """`done` of `refs` are resolved already. A negative timeout is none."""
    deadline = time.monotonic() + timeout
    if done < needed:
        waiting.block(refs, needed, timeout, False)
    ready, rest = split_ready(refs, needed)
    if all(arrival(blobs, ref)._done for ref in ready if type(ref._payload) is tuple):
        return ready, rest
    while True:
        here = [ref for ref in refs if ref._done and arrival(blobs, ref)._done]
        left = -1 if timeout < 0 else max(0.0, deadline - time.monotonic())
        if len(here) >= needed or left == 0:
            chosen = set(here[:needed])
            return here[:needed], [ref for ref in refs if ref not in chosen]
        waiting.block([arrival(blobs, ref) for ref in refs], needed, left, False)
