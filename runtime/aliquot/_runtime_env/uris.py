"""How a runtime environment names a snapshot: a folder or file as it was at one moment."""

from collections.abc import Mapping
from typing import Any

_SCHEME = "snapshot://"


def snapshot_uri(name: str, path: str) -> str:
    return f"{_SCHEME}{name}/{path.removeprefix('/')}"


def is_snapshot(entry: str) -> bool:
    return entry.startswith(_SCHEME)


def original_path(entry: str) -> str:
    """What a snapshot was taken of. Any other entry is that already."""
    return "/" + entry.removeprefix(_SCHEME).partition("/")[2] if is_snapshot(entry) else entry


def code_entries(env: Mapping[str, Any]) -> list[str]:
    """The working_dir and the py_modules of a merged environment."""
    return [*filter(None, [env.get("working_dir")]), *env.get("py_modules", ())]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
