"""Remote functions: what `@remote` makes of a function."""

from aliquot._api.calls.functions import RemoteFunction
from aliquot._api.public import publish

__all__ = ["RemoteFunction"]

publish(__name__, RemoteFunction)
