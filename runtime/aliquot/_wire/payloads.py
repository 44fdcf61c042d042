"""How a value travels: as a plain scalar, or as (kind, data, ids of the references inside)."""

from typing import Annotated, Any, TypeAlias

from aliquot._core import FIRST_FAILURE

Payload: TypeAlias = Annotated[Any, "payload"]

PICKLED = 0  # Data is the pickle.
STORED = 1  # Data is the id of a blob in the arena, which is also the last of the references.
PLAIN = 2  # Data is the value: the controller's answers.
RAISED = FIRST_FAILURE  # Data is the payload of what user code raised.
FAILURE = FIRST_FAILURE + 1  # Data is (name of the exception class, message).


def plain(value: object) -> Payload:
    return (PLAIN, value, ())


def failure(error: str, message: str) -> Payload:
    """An error that the runtime itself reports. `error` names a built-in or one of `exceptions`."""
    return (FAILURE, (error, message), ())


def failure_text(payload: Payload) -> str:
    return payload[1][1]


def references_in(payload: Payload) -> tuple[int, ...]:
    return payload[2] if type(payload) is tuple else ()
