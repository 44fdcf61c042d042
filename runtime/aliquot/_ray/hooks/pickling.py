"""The libraries pickle trainables and deployments themselves, with plain cloudpickle."""

from collections.abc import Callable, Iterator, Mapping
from types import CodeType, SimpleNamespace
from typing import Any

import cloudpickle

from aliquot._store.serialization import dumps_to_bytes, reduce_code
from aliquot._store.serializers import registered

Reducer = Callable[[Any], Any]


def adapt_cloudpickle() -> None:
    """Have it keep functions' file names for tracebacks, and honour `register_serializer`."""
    cloudpickle.Pickler.dispatch_table[CodeType] = reduce_code
    cloudpickle.Pickler.dispatch_table.maps.insert(1, _Registered())  # Writes go to the first.


class _Registered(Mapping[type, Reducer]):
    def __getitem__(self, cls: type) -> Reducer:
        return registered[cls].reduce

    def __iter__(self) -> Iterator[type]:
        return iter(registered)

    def __len__(self) -> int:
        return len(registered)


class SerializationContext:
    def serialize(self, value: object) -> SimpleNamespace:
        """Data asks only for the size."""
        return SimpleNamespace(total_bytes=len(dumps_to_bytes(value)))

    def _register_cloudpickle_reducer(self, cls: type, reducer: Reducer) -> None:
        cloudpickle.Pickler.dispatch_table[cls] = reducer

    def _unregister_cloudpickle_reducer(self, cls: type) -> None:
        cloudpickle.Pickler.dispatch_table.pop(cls, None)
