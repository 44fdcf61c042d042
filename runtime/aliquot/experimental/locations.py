"""Which nodes hold an object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aliquot._api.objects import survey
from aliquot._core import ObjectRef
from aliquot._observe.observer import CONTROLLER_SECONDS, observing
from aliquot._wire import queries
from aliquot._wire.payloads import blob_in, inline_size
from aliquot.exceptions import GetTimeoutError

__all__ = ["get_local_object_locations", "get_object_locations"]


def get_object_locations(
    obj_refs: Sequence[ObjectRef[Any]], timeout_ms: int = -1
) -> dict[ObjectRef[Any], dict[str, Any]]:
    """Say where each object is, without copying it or waiting for its call.

    Args:
        obj_refs: A list of references.
        timeout_ms: How long to wait for the head's answer. By default, 30 s.

    Returns:
        For each reference, the `node_ids` whose stores have a copy, and its approximate `object_size` in
        bytes. A small value is in no store. Nor is one that is not ready, and its size is None.

    Raises:
        GetTimeoutError: The head did not answer in time.
    """
    refs, client, _ = survey(obj_refs, "get_object_locations", distinct=False)
    if client is None:
        return {}
    try:
        with observing(timeout=CONTROLLER_SECONDS if timeout_ms < 0 else timeout_ms / 1000) as observer:
            client.references.fetch(refs)
            observer.ask(queries.BlobLocations(()))  # What was fetched arrives before this answer.
            payloads = {ref: ref._payload for ref in refs if ref._done}
            blobs = {ref: blob for ref, payload in payloads.items() if (blob := blob_in(payload))}
            nodes = observer.ask(queries.BlobLocations(tuple(id for id, _, _ in blobs.values())))
    except TimeoutError as error:
        raise GetTimeoutError(str(error)) from None
    found: dict[ObjectRef[Any], dict[str, Any]] = {
        ref: {"node_ids": [], "object_size": inline_size(payloads[ref]) if ref in payloads else None}
        for ref in refs
    }
    for (ref, (_, _, size)), node_ids in zip(blobs.items(), nodes, strict=True):
        found[ref] = {"node_ids": list(node_ids), "object_size": size}
    return found


def get_local_object_locations(obj_refs: Sequence[ObjectRef[Any]]) -> dict[ObjectRef[Any], dict[str, Any]]:
    """Say what this process already knows of where each object is, without asking any other.

    Returns:
        As `get_object_locations`, but `node_ids` names only the node that made the value, and the size is
        None until this process has heard of the value. `did_spill` is None, since only that node knows.
    """
    found = {}
    for ref in obj_refs:
        blob, size = blob_in(ref._payload), inline_size(ref._payload) if ref._done else None
        node_ids, size = ([blob[1]], blob[2]) if blob else ([], size)
        found[ref] = {"node_ids": node_ids, "object_size": size, "did_spill": None}
    return found
