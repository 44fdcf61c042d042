"""The key-value store that all of a runtime's processes share."""

MOST_BYTES = 512 << 20
OVERHEAD = 200  # What the head spends on an entry, besides its bytes.

Name = tuple[bytes, bytes]  # A namespace, and a key in it.


class KeyStore:
    def __init__(self) -> None:
        self.size = 0
        self._namespaces: dict[bytes, dict[bytes, bytes]] = {}
        self._owners: dict[Name, int] = {}  # The client that each ephemeral key ends with.
        self._owned: dict[int, set[Name]] = {}

    def get(self, namespace: bytes, key: bytes) -> bytes | None:
        return self._namespaces.get(namespace, {}).get(key)

    def starting_with(self, namespace: bytes, prefix: bytes) -> list[bytes]:
        return sorted(key for key in self._namespaces.get(namespace, ()) if key.startswith(prefix))

    def has_room_for(self, namespace: bytes, key: bytes, value: bytes) -> bool:
        replaced = _size(namespace, key, self.get(namespace, key))
        return self.size - replaced + _size(namespace, key, value) <= MOST_BYTES

    def put(self, namespace: bytes, key: bytes, value: bytes, owner: int = 0) -> None:
        self.delete(namespace, key)
        self._namespaces.setdefault(namespace, {})[key] = value
        self.size += _size(namespace, key, value)
        if owner:
            self._owners[namespace, key] = owner
            self._owned.setdefault(owner, set()).add((namespace, key))

    def delete(self, namespace: bytes, key: bytes) -> bool:
        entries = self._namespaces.get(namespace, {})
        if key not in entries:
            return False
        self.size -= _size(namespace, key, entries.pop(key))
        if not entries:
            del self._namespaces[namespace]
        if owner := self._owners.pop((namespace, key), 0):
            self._owned[owner].remove((namespace, key))
        return True

    def forget_owner(self, owner: int) -> None:
        for name in list(self._owned.get(owner, ())):
            self.delete(*name)
        self._owned.pop(owner, None)


def _size(namespace: bytes, key: bytes, value: bytes | None) -> int:
    return 0 if value is None else len(namespace) + len(key) + len(value) + OVERHEAD
