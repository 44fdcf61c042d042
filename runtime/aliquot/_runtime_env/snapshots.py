"""Takes snapshots of an environment's working_dir and py_modules, and hands them to the agent.

A snapshot is a zip file with no name in the file system, so nothing is left however the process ends.
"""

from __future__ import annotations

import hashlib
import os
import select
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import closing
from typing import IO, Any

from aliquot._core import Channel
from aliquot._runtime_env import archives
from aliquot._runtime_env.checks import ARCHIVES
from aliquot._runtime_env.uris import is_snapshot, snapshot_uri
from aliquot._wire import local, messages
from aliquot.exceptions import RuntimeEnvSetupError

_DOWNLOAD_STALL_SECONDS = 120


class Snapshots:
    """Those that one process has taken for one job. A folder is read once, when it is first named."""

    def __init__(self) -> None:
        self.salt = os.urandom(8)  # Workers can write in their copy, so another job's is never shared.
        self._known: dict[tuple[object, ...], str] = {}
        self._unsent: dict[str, IO[bytes] | None] = {}  # None for one that the cluster should have already.

    def take(self, env: Mapping[str, Any], inherited: list[str]) -> dict[str, Any]:
        """The environment, with a snapshot's URI in place of each path that is not `inherited`."""

        def uri_of(entry: str, is_module: bool) -> str:
            return (
                entry if entry in inherited else self._uri(entry, is_module, tuple(env.get("excludes", ())))
            )

        taken = dict(env)
        if "working_dir" in env:
            taken["working_dir"] = uri_of(env["working_dir"], False)
        if "py_modules" in env:
            taken["py_modules"] = [uri_of(entry, True) for entry in env["py_modules"]]
        return taken

    def forget(self, path: str) -> None:
        """Read this folder again when it is next named."""
        self._known = {key: uri for key, uri in self._known.items() if key[0] != path}

    def hand_over(self, agent: str, job: int) -> None:
        """Return once the cluster has every snapshot taken so far."""
        while self._unsent:
            uri, archive = self._unsent.popitem()
            try:
                _send(agent, messages.KeepSnapshot(job, uri, archive is not None), archive)
            except BaseException:
                self._known = {key: known for key, known in self._known.items() if known != uri}
                raise
            finally:
                if archive is not None:
                    archive.close()

    def _uri(self, entry: str, is_module: bool, excludes: tuple[str, ...]) -> str:
        status = os.stat(entry) if entry.endswith(ARCHIVES) and os.path.isfile(entry) else None
        key = entry, is_module, excludes, status and (status.st_ino, status.st_mtime_ns, status.st_size)
        if key not in self._known:
            if is_snapshot(entry):
                self._known[key], self._unsent[entry] = entry, None
            else:
                self._known[key] = self._take(archives.Source(entry, excludes=excludes), is_module)
        return self._known[key]

    def _take(self, source: archives.Source, is_module: bool) -> str:
        archive = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            path = _fill(archive, source, is_module)
        except archives.TooLarge as error:
            archive.close()
            warnings.warn(f"{error} Workers will use it in place, so every node must have it.", stacklevel=2)
            return source.path
        except BaseException:
            archive.close()
            raise
        digest = hashlib.sha256(self.salt)
        archive.seek(0)
        while chunk := archive.read(1 << 20):
            digest.update(chunk)
        uri = snapshot_uri(digest.hexdigest()[:24], path)
        self._unsent[uri] = archive
        return uri


def _fill(archive: IO[bytes], source: archives.Source, is_module: bool) -> str:
    """Write the source as a zip file, and return the path by which to know it."""
    path = source.path
    if "://" in path:
        return _download(path, archive)
    if os.path.isdir(path) or not path.endswith(ARCHIVES):
        archives.pack(source, archive, keep_name=is_module)
    else:
        with open(path, "rb") as file:
            shutil.copyfileobj(file, archive)
        _check_zip(archive, path)
    return path


def _download(address: str, archive: IO[bytes]) -> str:
    """As on Ray, a lone top-level folder is left out: sites wrap a repository in one."""
    from urllib.parse import urlsplit
    from urllib.request import urlopen

    parts = urlsplit(address)
    shown = f"{parts.scheme}://{parts.hostname or ''}{parts.path}"  # The rest may hold a secret.
    with tempfile.TemporaryFile() as download:
        try:
            with urlopen(address, timeout=_DOWNLOAD_STALL_SECONDS) as response:
                shutil.copyfileobj(response, download)
        except OSError as error:
            raise RuntimeEnvSetupError(f"{shown} could not be downloaded: {error}") from None
        _check_zip(download, shown)
        with zipfile.ZipFile(download) as wrapped, zipfile.ZipFile(archive, "w") as unwrapped:
            tops = {name.partition("/")[:2] for name in wrapped.namelist()} - {("__MACOSX", "/")}
            wrapper = "".join(tops.pop()) if len(tops) == 1 else ""
            for member in wrapped.infolist():
                data = wrapped.read(member)
                if wrapper.endswith("/"):
                    member.filename = member.filename.removeprefix(wrapper)
                if member.filename:
                    unwrapped.writestr(member, data)
    return os.path.basename(parts.path)


def _check_zip(file: IO[bytes], shown: str) -> None:
    if not zipfile.is_zipfile(file):
        raise ValueError(f"runtime_env names {shown}, which is not a zip file. It may be cut short.")


def _send(agent: str, message: messages.KeepSnapshot, archive: IO[bytes] | None) -> None:
    """This has a connection of its own, so that a slow copy to the head holds up no call."""
    with closing(Channel(local.connect(agent).detach())) as channel:
        channel.post(messages.to_frame(message), -1 if archive is None else os.dup(archive.fileno()))
        poller = select.poll()
        while not (frames := channel.receive()):
            if channel.ended:
                raise RuntimeEnvSetupError("aliquot's agent ended before it had taken the program's files.")
            poller.register(channel.fd, select.POLLIN | (0 if channel.flush() else select.POLLOUT))
            poller.poll()
    if refusal := messages.from_frame(frames[0]).payload:
        raise RuntimeEnvSetupError(refusal)
