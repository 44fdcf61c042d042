"""References that a program makes from an id, with `ObjectRef(binary)`."""

from typing import Any, NoReturn

from aliquot._client import current
from aliquot._core import ObjectRef


class _NoClient:
    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError(
            "This reference names no object: it is ObjectRef.nil(), or was made from an id before init(). "
            "Use one that .remote() or put() returned."
        )


_NO_CLIENT = _NoClient()


def client_for(ref: ObjectRef[Any]) -> object:
    """Tie a new reference to the object of its id, and return what is to be its `_client`."""
    context = current.context
    if context is None or ref.is_nil():
        return _NO_CLIENT
    context.client.references.stand_for(ref)
    return context.client
