"""Ids as programs see them. The runtime context gives the same ids as hexadecimal strings."""

from __future__ import annotations

import os
from typing import TypeVar

_Id = TypeVar("_Id", bound="_ID")


class _ID(int):
    _BYTES = 8

    def __new__(cls: type[_Id], id: int | bytes) -> _Id:
        if isinstance(id, bytes):
            if len(id) != cls._BYTES:
                raise ValueError(f"A {cls.__name__} has {cls._BYTES} bytes, not {len(id)}.")
            id = int.from_bytes(id, "big")
        return super().__new__(cls, id)

    @classmethod
    def from_hex(cls: type[_Id], hex_id: str) -> _Id:
        """The id that `hex()` wrote. Raises ValueError for any other text."""
        return cls(bytes.fromhex(hex_id))

    @classmethod
    def from_random(cls: type[_Id]) -> _Id:
        """An id that names nothing."""
        return cls(os.urandom(cls._BYTES))

    @classmethod
    def nil(cls: type[_Id]) -> _Id:
        """The id that stands for none."""
        return cls(0)

    @classmethod
    def size(cls) -> int:
        """The length of `binary()`."""
        return cls._BYTES

    def hex(self) -> str:
        """The id as hexadecimal text."""
        return self.binary().hex()

    def binary(self) -> bytes:
        """The id as bytes."""
        return self.to_bytes(self._BYTES, "big")

    def is_nil(self) -> bool:
        """Whether this stands for none."""
        return self == 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.hex()})"


class ActorID(_ID):
    """Names an actor, across its restarts."""


class JobID(_ID):
    """Names a driver and all the work that it started."""

    _BYTES = 4


class NodeID(_ID):
    """Names a node."""

    _BYTES = 28


class PlacementGroupID(_ID):
    """Names a placement group."""


class TaskID(_ID):
    """Names one call of a remote function or of an actor's method."""


class WorkerID(_ID):
    """Names a driver's or a worker's process."""
