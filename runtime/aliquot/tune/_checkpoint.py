"""A folder of files from which a trial can go on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

_METADATA = ".metadata.json"


class Checkpoint:
    """A folder of files. `report` stores a copy, so the original may be a temporary one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """The checkpoint in this folder. Raises `NotADirectoryError` if there is none."""
        if not os.path.isdir(path):
            raise NotADirectoryError(f"A checkpoint is a folder, and {os.fspath(path)!r} is not one.")
        return cls(path)

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """Give the folder's path, for reading only."""
        yield self.path

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files to `path`, or to a new temporary folder, and return where they are."""
        import shutil
        import tempfile

        target = tempfile.mkdtemp(prefix="checkpoint_") if path is None else os.fspath(path)
        return shutil.copytree(self.path, target, dirs_exist_ok=True)

    def get_metadata(self) -> dict[str, Any]:
        """What `set_metadata` stored, or an empty dict."""
        import json

        with contextlib.suppress(FileNotFoundError), open(os.path.join(self.path, _METADATA), "rb") as file:
            return json.load(file)
        return {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Store a dict of JSON data in the folder, in place of any earlier one."""
        import json

        text = json.dumps(metadata)
        with open(os.path.join(self.path, _METADATA), "w") as file:
            file.write(text)

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        """Add to the stored dict."""
        self.set_metadata({**self.get_metadata(), **metadata})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r})"
