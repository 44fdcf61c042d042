"""How a value travels: as a plain scalar, or as (kind, data, ids of the references inside)."""

import pickle
from collections.abc import Collection
from typing import Annotated, Any, TypeAlias

from aliquot._core import FIRST_FAILURE, MAX_FRAME, encode_message
from aliquot._core import HANDED_OVER as HANDED_OVER
from aliquot._core import PICKLED as PICKLED
from aliquot._core import STORED as STORED

Payload: TypeAlias = Annotated[Any, "payload"]

# PICKLED: data is what `_store.serialization.loads` takes.
# STORED: data is what `blob_in` returns. The blob's id is also the last of the references.
# HANDED_OVER: the same in a reply whose blob is local. The caller's link turns it into STORED.
PLAIN = 2  # Data is the value: the controller's answers.
RAISED = FIRST_FAILURE  # Data is the payload of what user code raised.
FAILURE = FIRST_FAILURE + 1  # Data is (name of the exception class, message, its attributes).

ALWAYS_INLINE = 2048  # Bytes. The store deals in pages, so it would not keep a smaller value any cheaper.

_MOST_INLINE = MAX_FRAME - (4 << 20)  # The rest of the frame is for the call itself.
_ALWAYS_FIT = 1000  # Each is a scalar, or at most the store's inline limit.


def plain(value: object) -> Payload:
    return (PLAIN, value, ())


def failure(error: str, message: str, **attributes: object) -> Payload:
    """An error that the runtime itself reports. `error` names a built-in or one of `exceptions`."""
    return (FAILURE, (error, message, attributes), ())


def input_failure(consumer: str, payload: Payload) -> Payload:
    """The failure of a call named `consumer`, one of whose arguments failed with `payload`."""
    if payload[0] != FAILURE:
        return payload
    error, message, attributes = payload[1]
    return failure(error, message, **{"consumer": consumer, **attributes})


def cancellation(name: str, was_running: bool = False) -> Payload:
    text = f"The call to {name} was cancelled."
    return failure("TaskCancelledError", text, raised_in=name if was_running else "")


def group_removed() -> Payload:
    return failure("TaskPlacementGroupRemoved", "The task's placement group was removed.")


def failure_text(payload: Payload) -> str:
    return payload[1][1]


def references_in(payload: Payload) -> tuple[int, ...]:
    return payload[2] if type(payload) is tuple else ()


def blob_in(payload: Payload) -> tuple[int, str, int] | None:
    """For a value in the store: its blob's id, the id of the node that made it, and its size."""
    return payload[1] if type(payload) is tuple and payload[0] == STORED else None


def inline_size(payload: Payload) -> int:
    """About how many bytes of a value the payload itself carries. Nothing for an error."""
    kind = type(payload)
    if kind is tuple:
        return len(payload[1]) if payload[0] == PICKLED else 0
    return len(payload) if kind is bytes or kind is str else 0


def inline_bytes(payload: Payload) -> bytes:
    """What a blob must hold to take the place of a payload that has an `inline_size`."""
    return payload[1] if type(payload) is tuple else pickle.dumps(payload, 5)


def overflow_of(payloads: Collection[Payload], what: str) -> str:
    """Why these small values cannot travel in one frame together; empty if they can."""
    if len(payloads) <= _ALWAYS_FIT:
        return ""
    size = sum(len(encode_message(payload)) + 8 for payload in payloads)
    if size <= _MOST_INLINE:
        return ""
    return (
        f"its {len(payloads):,} {what} come to {size:,} bytes, which is over the limit of {_MOST_INLINE:,} "
        f"for one message. Put references to them in a list, and get() them where they are needed"
    )
