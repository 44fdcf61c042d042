"""A small key-value store that every process of a runtime shares, across jobs.

Keys, values and namespaces are bytes; a string stands for its UTF-8. A key stays until it is deleted or
the runtime ends. The head keeps all of it in memory, so pass large values with `aliquot.put` instead.
"""

from __future__ import annotations

from aliquot._client.queries import ask
from aliquot._wire import queries

__all__ = ["delete", "exists", "get", "keys", "put"]

_LARGEST_ENTRY = 128 << 20
_Text = str | bytes


def put(key: _Text, value: _Text, overwrite: bool = True, *, namespace: _Text | None = None) -> bool:
    """Store a value, and return whether the key had one already.

    Without `overwrite`, an existing value is left as it is, so of several processes that try, one gets
    False. Raises `ValueError` for an entry above 128 MiB, and when the store's 512 MiB are full.
    """
    entry = _as_bytes(namespace or b""), _as_bytes(key), _as_bytes(value)
    if (size := sum(map(len, entry))) > _LARGEST_ENTRY:
        raise ValueError(
            f"A key and its value may have {_LARGEST_ENTRY:,} bytes, not {size:,}. Use aliquot.put instead."
        )
    return ask(queries.PutKey(*entry, bool(overwrite)))


def get(key: _Text, *, namespace: _Text | None = None) -> bytes | None:
    """Return a key's value, or None if it has none."""
    return ask(queries.GetKey(_as_bytes(namespace or b""), _as_bytes(key)))


def exists(key: _Text, *, namespace: _Text | None = None) -> bool:
    """Return whether a key has a value."""
    return ask(queries.HasKey(_as_bytes(namespace or b""), _as_bytes(key)))


def keys(prefix: _Text = b"", *, namespace: _Text | None = None) -> list[bytes]:
    """Return the keys that start with `prefix`, sorted."""
    return list(ask(queries.ListKeys(_as_bytes(namespace or b""), _as_bytes(prefix))))


def delete(key: _Text, *, del_by_prefix: bool = False, namespace: _Text | None = None) -> int:
    """Delete a key, or with `del_by_prefix` every key that starts with it, and return how many went."""
    return ask(queries.DeleteKeys(_as_bytes(namespace or b""), _as_bytes(key), bool(del_by_prefix)))


def _as_bytes(text: _Text) -> bytes:
    if not isinstance(text, str | bytes):
        raise TypeError(
            f"The key-value store takes bytes or strings, not {type(text).__name__}. Serialize it first."
        )
    return text.encode() if isinstance(text, str) else bytes(text)
