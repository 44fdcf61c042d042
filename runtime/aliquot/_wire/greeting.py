"""The one part of the protocol that every version shares, so that two different ones can say so.

A driver's first frame is (any number, (its job, its version)). An agent of another version answers with a
refusal, in the form that version 0.1.0 gave it. Neither form may change.
"""

from typing import Any

from aliquot._version import __version__

_ANSWER, _FAILURE = 34, 9  # Their numbers in 0.1.0.


def refusal_for(frame: object) -> tuple[Any, ...] | None:
    """The frame with which to answer a driver's first, if the driver is of another version."""
    match frame:
        case (int(), (tuple(), str(version))) if version != __version__:
            text = f"This is aliquot {version}, but the runtime is {__version__}. Install the same."
            return _ANSWER, (0, (_FAILURE, ("ConnectionError", text), ()))
    return None


def raise_if_refusal(frame: object) -> None:
    """Check an agent's first frame. An agent of our own version refuses in the same form."""
    match frame:
        case (int(), (0, (int(), (str(error), str(text), *_), _))):
            raise (ValueError if error == "ValueError" else ConnectionError)(text)
