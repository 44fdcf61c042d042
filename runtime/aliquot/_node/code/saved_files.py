"""Copies, beside the head's journal, of the code that the head keeps for jobs."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from aliquot._core import decode_message, encode_message

_CHUNK = 1 << 20

log = logging.getLogger("aliquot")


class SavedFiles:
    """Each entry is a file, with a second that holds its key. With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    def entries(self) -> Iterator[tuple[Any, IO[bytes]]]:
        for label in sorted(self._folder.glob("*.key")) if self._folder else ():
            with suppress(OSError, ValueError):
                yield decode_message(label.read_bytes()), label.with_suffix(".data").open("rb")

    async def put(self, key: object, file: IO[bytes] | None) -> None:
        if self._folder is None:
            return
        try:
            with open(os.devnull if file is None else os.dup(file.fileno()), "rb") as own:
                await asyncio.to_thread(self._write, self._folder, key, own.fileno())
        except OSError as error:
            log.warning("aliquot: a job's code will not outlive this head: %s", error)

    def remove(self, key: object) -> None:
        for suffix in (".key", ".data") if self._folder else ():
            with suppress(OSError):
                self._path(key, suffix).unlink()

    def _write(self, folder: Path, key: object, source: int) -> None:
        """The key comes last, so an entry that was cut short is never found."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self._path(key, ".data"), "wb") as copy:
            for offset in range(0, os.fstat(source).st_size, _CHUNK):
                copy.write(os.pread(source, _CHUNK, offset))
            copy.flush()
            os.fsync(copy.fileno())
        self._path(key, ".key").write_bytes(encode_message(key))

    def _path(self, key: object, suffix: str) -> Path:
        assert self._folder is not None
        return self._folder / (hashlib.sha256(encode_message(key)).hexdigest()[:32] + suffix)
