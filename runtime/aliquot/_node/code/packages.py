"""Which files of a driver's code go to other nodes, and the archive that carries them. All of it blocks."""

from __future__ import annotations

import fnmatch
import io
import os
import re
import shutil
import stat
import zipfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aliquot.exceptions import RuntimeEnvSetupError

MAX_BYTES = 256 << 20
MAX_FILES = 50_000
_MAX_DATA_FILE = 1 << 20  # In a package beside the script. Larger ones are data sets and checkpoints.
_CODE = (".py", ".so")
_NEVER = frozenset({".git", "__pycache__"})

# For each file: its name below the source's parent, size, whole seconds of mtime, and inode.
Manifest = tuple[tuple[bytes, int, int, int], ...]


class Source(NamedTuple):
    """A file or folder on the driver's machine."""

    path: str
    modules_only: bool = False
    excludes: tuple[str, ...] = ()


def list_files(source: Source) -> Manifest:
    parent, files, total = os.path.dirname(source.path), [], 0
    for path, status in _walk(source):
        name = os.fsencode(os.path.relpath(path, parent))
        files.append((name, status.st_size, int(status.st_mtime), status.st_ino))
        total += status.st_size
        if total > MAX_BYTES or len(files) > MAX_FILES:
            raise RuntimeEnvSetupError(
                f"{source.path} is too large to copy to other nodes: the limit is {MAX_BYTES >> 20} MiB in "
                f"{MAX_FILES:,} files. Leave data out with runtime_env['excludes'], or put the folder "
                "at the same path on every node."
            )
    return tuple(files)


def is_here(source: Source, manifest: Manifest) -> bool:
    """Say whether this machine has the same files at the same path, as with a shared file system."""
    parent = os.fsencode(os.path.dirname(source.path))
    for name, size, mtime, inode in manifest:
        try:
            status = os.stat(os.path.join(parent, name))
        except OSError:
            return False
        written_since = status.st_ino == inode and status.st_mtime >= mtime  # The very file, such as a log.
        if (status.st_size, int(status.st_mtime)) != (size, mtime) and not written_since:
            return False
    return os.path.exists(source.path)


def pack(source: Source) -> bytes:
    parent, archive = os.fsencode(os.path.dirname(source.path)), io.BytesIO()
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
        for name, *_ in list_files(source):
            try:  # Latin-1 carries any name, whatever its encoding.
                zipped.write(os.fsdecode(os.path.join(parent, name)), name.decode("latin-1"))
            except (FileNotFoundError, PermissionError):
                continue  # The driver could not have read it either.
    return archive.getvalue()


def unpack(source: Source, archive: bytes, folder: str) -> str:
    """Extract into `folder`, and return the path that stands for the source's."""
    with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
        for member in zipped.infolist():
            target = os.path.normpath(os.path.join(folder, os.fsdecode(member.filename.encode("latin-1"))))
            if not target.startswith(folder + os.sep):
                raise RuntimeEnvSetupError(
                    f"The copy of {source.path} holds {member.filename!r}, outside it."
                )
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with zipped.open(member) as packed, open(target, "wb") as file:
                shutil.copyfileobj(packed, file)
            os.chmod(target, 0o600 | (member.external_attr >> 16 & stat.S_IXUSR))
    path = os.path.join(folder, os.path.basename(source.path))
    if not os.path.exists(path):
        os.makedirs(path)
    return path


def _walk(source: Source) -> Iterator[tuple[str, os.stat_result]]:
    root = source.path
    if not os.path.isdir(root):
        if os.path.exists(root) or not source.modules_only:  # An import path need not exist.
            yield root, os.stat(root)
        return
    ignored = _Patterns([*(() if source.modules_only else _ignore_files(root)), *source.excludes])
    pending: list[tuple[str, bool, tuple[str, ...]]] = [(root, False, (os.path.realpath(root),))]
    while pending:
        folder, in_package, ancestors = pending.pop()
        for name, path, status in _entries(folder):
            is_folder = stat.S_ISDIR(status.st_mode)
            if name in _NEVER or ignored.match(os.path.relpath(path, root), is_folder):
                continue
            if is_folder:
                real = os.path.realpath(path)
                if real in ancestors or _has(path, "pyvenv.cfg") or _has(path, "conda-meta"):
                    continue
                if not source.modules_only or _is_importable(name, path, in_package):
                    pending.append((path, in_package or _has(path, "__init__.py"), (*ancestors, real)))
            elif stat.S_ISREG(status.st_mode):
                small_data = in_package and status.st_size <= _MAX_DATA_FILE and not name.startswith(".")
                if not source.modules_only or name.endswith(_CODE) or small_data:
                    yield path, status


def _entries(folder: str) -> Iterator[tuple[str, str, os.stat_result]]:
    for name in _names(folder):
        path = os.path.join(folder, name)
        try:
            yield name, path, os.stat(path)
        except OSError:  # A dangling link, or it has just been deleted.
            continue


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _has(folder: str, name: str) -> bool:
    return os.path.exists(os.path.join(folder, name))


def _is_importable(name: str, path: str, in_package: bool) -> bool:
    """A folder with no __init__.py counts if it directly holds a module or a package."""
    if in_package:
        return not name.startswith(".")
    return name.isidentifier() and any(
        inner.endswith(".py") or _has(os.path.join(path, inner), "__init__.py")
        for inner in _names(path)[:1000]
    )


def _ignore_files(root: str) -> Iterator[str]:
    for name in (".gitignore", ".rayignore"):
        if os.path.isfile(path := os.path.join(root, name)):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                yield from file


class _Patterns:
    """Lines in the syntax of .gitignore. The last one that matches decides."""

    def __init__(self, lines: Iterable[str]) -> None:
        stripped = (line.strip() for line in lines)
        self._rules = [_rule(line) for line in stripped if line and not line.startswith("#")][::-1]

    def match(self, relative: str, is_folder: bool) -> bool:
        parts = relative.split(os.sep)
        for pattern, folders_only, excludes in self._rules:
            if (is_folder or not folders_only) and _matches(pattern, parts):
                return excludes
        return False


def _rule(line: str) -> tuple[list[str], bool, bool]:
    pattern = line.removeprefix("!").removeprefix("\\")
    parts = re.split("/+", pattern.strip("/"))
    anchored = "/" in pattern.rstrip("/")
    return parts if anchored else ["**", *parts], pattern.endswith("/"), not line.startswith("!")


def _matches(pattern: list[str], parts: list[str]) -> bool:
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_matches(pattern[1:], parts[skip:]) for skip in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])
