"""Waiting for a large value that is on another node, or that was lost with one and is being made again."""

from __future__ import annotations

import time
from typing import Any

from aliquot._client.shell.blobs import Blobs
from aliquot._client.shell.waiting import Waiting
from aliquot._client.state.lineage import replacement_in
from aliquot._client.state.references import Ref
from aliquot._client.state.requests import Requests
from aliquot._wire import queries
from aliquot._wire.payloads import FAILURE, Payload, blob_in
from aliquot.exceptions import GetTimeoutError, ObjectLostError

_LAST_LOOK_SECONDS = 1.0


class ArgumentLostError(Exception):
    """A task does not wait for a lost argument: it may hold the very GPU that it takes to make it again."""


def arrival(blobs: Blobs, ref: Ref) -> Ref:
    """What to wait for next: the reference itself, or the copy of its value, which this starts."""
    blob = blob_in(ref._payload) if ref._done else None
    if blob is None or blob[1] == blobs.node:
        return ref
    with ref._client.lock:
        if ref._copying is None:
            ref._copying = ref._client.references.new()
            _copy(blobs, ref._payload, ref._copying)
    return ref._copying


def load_within(began: float, timeout: float, ref: Ref) -> Any:
    """The value of a reference that is done, if this node has it within `timeout` from `began`."""
    client, deadline = ref._client, began + timeout
    blobs, waiting = client.values.blobs, client.waiting
    blob = blob_in(ref._payload)
    copied = ref if blob is None or blobs.is_at_hand(blob[0]) else arrival(blobs, ref)
    if not (copied._done or waiting.block([copied], 1, max(0.0, deadline - time.monotonic()), False)):
        # The time may have been too short even to hear of a copy that is here already.
        where = client.requests.ask(queries.BlobLocations(ref._payload[1][:1]))
        is_known = waiting.until_done([where], _LAST_LOOK_SECONDS) and not where._failed
        if not (copied._done or (is_known and blobs.node in where._payload[1][0])):
            why = "It is still being copied from another node."
            if is_known and not where._payload[1][0]:
                why = "It was lost with its node, and is being computed again."
            raise GetTimeoutError(f"get() timed out after {timeout} seconds, waiting for {ref}. {why}")
    return client.values.load(ref)


def replacement(
    waiting: Waiting, requests: Requests, payload: Payload, error: ObjectLostError, may_wait: bool
) -> Payload:
    """What to read in place of a large value whose reading raised `error`. It may be an error's payload."""
    blob = payload[1][0]
    if type(error) is not ObjectLostError:
        raise error
    if not may_wait and not waiting.ask(queries.BlobLocations((blob,)))[0]:
        raise ArgumentLostError
    answer = requests.ask(queries.Recover(blob))
    waiting.block([answer], 1, -1, False)
    if (found := replacement_in(answer, payload)) is payload:
        raise error
    return found


def _copy(blobs: Blobs, payload: Payload, copied: Ref) -> None:
    """If it fails, `copied` is done all the same, and reading the value says why. Needs the lock."""
    client, blob = copied._client, blob_in(payload)

    def on_pinned(pinned: Ref) -> None:
        if blob and pinned._payload[0] == FAILURE and pinned._payload[1][0] == "ObjectLostError":
            client.references.when_done(client.requests.ask(queries.Recover(blob[0])), on_recovered)
        else:
            copied._resolve(None)

    def on_recovered(answer: Ref) -> None:
        found = replacement_in(answer, payload)
        _copy(blobs, None if found is payload else found, copied)

    if blob is None or blob[1] == blobs.node:
        copied._resolve(None)
    else:
        client.references.when_done(blobs.pin(blob[0]), on_pinned)  # The pin ends with its answer.
