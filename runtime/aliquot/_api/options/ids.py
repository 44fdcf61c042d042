"""Ids as programs see them."""


class _ID(int):
    def hex(self) -> str:
        return f"{self:016x}"

    def binary(self) -> bytes:
        return self.to_bytes(8, "big")

    def is_nil(self) -> bool:
        return self == 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.hex()})"


class ActorID(_ID):
    pass


class PlacementGroupID(_ID):
    pass
