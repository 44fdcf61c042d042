"""Snapshots of working_dir and py_modules: the head keeps their archives, and each node unpacks a copy."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import tempfile
import zipfile
import zlib
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

from aliquot._node.code import exchange, scratch
from aliquot._node.code.saved_files import SavedFiles
from aliquot._runtime_env.uris import original_path
from aliquot._wire.network import Hello
from aliquot._wording import series
from aliquot.exceptions import RuntimeEnvSetupError

MOST_KEPT_BYTES = 10 << 30  # In the copies of ended jobs that wrote files there.

log = logging.getLogger("aliquot")


class Archives:
    """On the head. An archive stays for as long as any job that has named it."""

    def __init__(self, saved: SavedFiles | None = None) -> None:
        self._saved = saved or SavedFiles()  # Each archive under job 0, and an empty file for each user.
        found = dict(self._saved.entries())
        self._kept = {uri: (file, set[int]()) for (uri, job), file in found.items() if not job}
        for (uri, job), file in found.items():
            if job:
                file.close()
                if uri in self._kept:
                    self._kept[uri][1].add(job)

    async def keep(self, job: int, uri: str, archive: IO[bytes] | None) -> None:
        is_new = archive is not None and uri not in self._kept
        if archive is not None and is_new:
            self._kept[uri] = archive, set()
        elif archive is not None:
            archive.close()
        self._find(uri)
        self._kept[uri][1].add(job)
        if is_new:
            await self._saved.put((uri, 0), archive)
        await self._saved.put((uri, job), None)

    async def open(self, uri: str) -> IO[bytes]:
        return open(os.dup(self._find(uri).fileno()), "rb")

    def drop_unused(self, living_jobs: Container[int]) -> None:
        for uri, (archive, jobs) in list(self._kept.items()):
            if not any(job in living_jobs for job in jobs):
                del self._kept[uri]
                archive.close()
                for job in (0, *jobs):
                    self._saved.remove((uri, job))

    async def serve_keep(self, sock: socket.socket, hello: Hello) -> None:
        try:
            archive = await exchange.receive(sock) if hello["archive"] else None
            await self.keep(hello["job"], hello["uri"], archive)
        except (RuntimeEnvSetupError, OSError) as error:
            await exchange.refuse(sock, error)
        else:
            await exchange.send(sock, None)

    async def serve_open(self, sock: socket.socket, hello: Hello) -> None:
        try:
            await exchange.send(sock, self._find(hello["uri"]))
        except RuntimeEnvSetupError as error:
            await exchange.refuse(sock, error)

    def _find(self, uri: str) -> IO[bytes]:
        if uri not in self._kept:
            raise RuntimeEnvSetupError(
                f"The cluster does not have {uri}. A snapshot ends with the jobs that use it, "
                f"so give the folder's path instead."
            )
        return self._kept[uri][0]


class HeadsArchives:
    """`Archives`, as another node reaches them."""

    def __init__(self, dial_head: exchange.DialHead) -> None:
        self._dial_head = dial_head

    async def keep(self, job: int, uri: str, archive: IO[bytes] | None) -> None:
        hello = {"purpose": "keep snapshot", "job": job, "uri": uri, "archive": archive is not None}
        try:
            with await self._dial_head(hello) as sock:
                if archive is not None:
                    await exchange.send(sock, archive)
                (await exchange.receive(sock)).close()
        finally:
            if archive is not None:
                archive.close()

    async def open(self, uri: str) -> IO[bytes]:
        return await exchange.fetch(self._dial_head({"purpose": "snapshot", "uri": uri}))


@dataclass(eq=False)
class _Copy:
    uri: str
    folder: str
    unpacked: asyncio.Task[set[tuple[str, int, int]]]  # The stamps of its files.
    jobs: set[int] = field(default_factory=set)
    size: int = 0  # Measured once its jobs have ended.

    def is_broken(self) -> bool:
        return self.unpacked.done() and (self.unpacked.cancelled() or self.unpacked.exception() is not None)

    def written(self) -> list[str]:
        """The files that workers have added or changed."""
        if not self.unpacked.done() or self.is_broken():
            return []
        return sorted(name for name, _, _ in _stamps(self.folder) - self.unpacked.result())


def _stamps(folder: str) -> set[tuple[str, int, int]]:
    """The relative path, time and size of each file."""
    found = set()
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in ("__pycache__", ".venv")]
        for path in (os.path.join(parent, name) for name in names):
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                found.add((os.path.relpath(path, folder), status.st_mtime_ns, status.st_size))
    return found


class Copies:
    """A node's copies. One in which a job has written files, such as checkpoints, outlives that job."""

    def __init__(
        self, new_folder: Callable[[str], str], open_archive: Callable[[str], Awaitable[IO[bytes]]]
    ) -> None:
        self._new_folder, self._open_archive = new_folder, open_archive
        self._used: dict[str, _Copy] = {}
        self._ended: list[_Copy] = []  # Oldest first.

    async def folder_of(self, job: int, uri: str) -> str:
        copy = self._used.get(uri)
        if copy is None or copy.is_broken():
            folder = self._new_folder("copy")
            copy = self._used[uri] = _Copy(uri, folder, asyncio.create_task(self._unpack(uri, folder)))
        copy.jobs.add(job)
        await asyncio.shield(copy.unpacked)
        return copy.folder

    async def release(self, job: int) -> None:
        for copy in self._used.values():
            copy.jobs.discard(job)
        unused = [self._used.pop(uri) for uri, copy in list(self._used.items()) if not copy.jobs]
        self._ended += unused
        for copy in unused:
            await asyncio.wait([copy.unpacked])
            if await asyncio.to_thread(copy.written):
                copy.size = await asyncio.to_thread(scratch.size_of, copy.folder)
            else:
                await self._remove(copy)
        while len(kept := [each for each in self._ended if each.size]) > 1:
            if sum(each.size for each in kept) <= MOST_KEPT_BYTES:
                break
            _warn_of_loss(kept[0])
            await self._remove(kept[0])

    def close(self) -> None:
        for copy in (*self._ended, *self._used.values()):
            try:
                _save_written(copy)
            except OSError:
                _warn_of_loss(copy)

    async def _unpack(self, uri: str, folder: str) -> set[tuple[str, int, int]]:
        from aliquot._runtime_env.archives import unpack

        try:
            with await self._open_archive(uri) as archive:
                await asyncio.to_thread(unpack, archive, folder)
            return await asyncio.to_thread(_stamps, folder)
        except (OSError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            await scratch.remove(folder)
            raise RuntimeEnvSetupError(f"{original_path(uri)} could not be unpacked here: {error}") from None

    async def _remove(self, copy: _Copy) -> None:
        self._ended.remove(copy)
        await scratch.remove(copy.folder)


def _save_written(copy: _Copy) -> None:
    """They may be a run's checkpoints, so they move out of the folder that goes with the agent."""
    if written := copy.written():
        folder = tempfile.mkdtemp(prefix="aliquot-output-")
        for name in written:
            os.renames(os.path.join(copy.folder, name), os.path.join(folder, name))
        log.warning(
            "aliquot: what workers wrote in their copy of %s is now in %s: %s. "
            "To choose where a file goes, write it to an absolute path.",
            original_path(copy.uri),
            folder,
            series(written),
        )


def _warn_of_loss(copy: _Copy) -> None:
    if written := copy.written():
        log.warning(
            "aliquot: deleting the workers' copy of %s, and with it what they wrote there: %s. "
            "To keep a file, write it to an absolute path.",
            original_path(copy.uri),
            series(written),
        )
