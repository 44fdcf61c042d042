"""Which files of a folder are sent to workers, and the zip file that carries them. All of it blocks."""

from __future__ import annotations

import os
import shutil
import stat
import zipfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from pathspec import GitIgnoreSpec

MAX_BYTES = 512 << 20
MAX_FILES = 50_000
_MAX_DATA_FILE = 1 << 20  # In a package beside the script. Larger ones are data sets and checkpoints.
_CODE = (".py", ".so")
_NEVER = frozenset({".git", "__pycache__"})
_RAW_NAME = b"latin-1"  # The comment of a member whose name is not UTF-8, and is stored byte for byte.

# For each file: its name below the source's parent, size, whole seconds of mtime, and inode.
Manifest = tuple[tuple[bytes, int, int, int], ...]
# Ignore patterns, each set with the folder that it is relative to. The first set with a match decides.
_Rules = tuple[tuple[str, GitIgnoreSpec], ...]


class TooLarge(ValueError):
    pass


class Source(NamedTuple):
    """A file or folder on the caller's machine."""

    path: str
    modules_only: bool = False
    excludes: tuple[str, ...] = ()


def list_files(source: Source) -> Manifest:
    parent = os.path.dirname(source.path)
    return tuple(
        (os.fsencode(os.path.relpath(path, parent)), status.st_size, int(status.st_mtime), status.st_ino)
        for path, status in _within_limits(source)
        if stat.S_ISREG(status.st_mode)
    )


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


def pack(source: Source, file: IO[bytes], keep_name: bool = False) -> None:
    """Write a zip file of what the folder holds, or with `keep_name` of the folder or file itself."""
    root = os.path.dirname(source.path) if keep_name else source.path
    with zipfile.ZipFile(file, "w") as zipped:
        for path, status in _within_limits(source):
            if path == root:
                continue
            member = _member(os.path.relpath(path, root), status)
            if member.is_dir():
                zipped.writestr(member, b"")
                continue
            try:
                with open(path, "rb") as original, zipped.open(member, "w") as packed:
                    shutil.copyfileobj(original, packed)
            except (FileNotFoundError, PermissionError):
                continue  # The program could not have read it either.
    file.flush()


def unpack(file: IO[bytes], folder: str) -> None:
    """Extract a zip file, with its executable bits."""
    os.makedirs(folder, exist_ok=True)
    with zipfile.ZipFile(file) as zipped:
        for member in zipped.infolist():
            name = member.filename
            if member.comment == _RAW_NAME:
                name = os.fsdecode(name.encode("latin-1"))
            target = os.path.normpath(os.path.join(folder, name))
            if not (target + os.sep).startswith(folder + os.sep):
                raise ValueError(f"it holds {name!r}, which would lie outside its folder")
            os.makedirs(target if member.is_dir() else os.path.dirname(target), exist_ok=True)
            if not member.is_dir():
                with zipped.open(member) as packed, open(target, "wb") as copy:
                    shutil.copyfileobj(packed, copy)
                os.chmod(target, 0o600 | (member.external_attr >> 16 & stat.S_IXUSR))


def _member(name: str, status: os.stat_result) -> zipfile.ZipInfo:
    """It has no time, so that equal contents give equal archives."""
    member = zipfile.ZipInfo(name + "/" * stat.S_ISDIR(status.st_mode))
    member.external_attr = status.st_mode << 16
    if not name.isprintable():
        member.filename, member.comment = os.fsencode(member.filename).decode("latin-1"), _RAW_NAME
    return member


def _within_limits(source: Source) -> list[tuple[str, os.stat_result]]:
    found, total = [], 0
    for path, status in _walk(source):
        found.append((path, status))
        total += status.st_size
        if total > MAX_BYTES or len(found) > MAX_FILES:
            raise TooLarge(
                f"{source.path} is too large to copy: the limit is {MAX_BYTES >> 20} MiB in {MAX_FILES:,} "
                f"files. Leave data out with runtime_env['excludes']."
            )
    return found


def _walk(source: Source) -> Iterator[tuple[str, os.stat_result]]:
    root = source.path
    if os.path.exists(root) or not source.modules_only:  # An import path need not exist.
        yield root, os.stat(root)
    excludes: _Rules = ((root, GitIgnoreSpec.from_lines(source.excludes)),)
    pending: list[tuple[str, bool, tuple[str, ...], _Rules]] = [(root, False, (os.path.realpath(root),), ())]
    while pending:
        folder, in_package, ancestors, rules = pending.pop()
        if not source.modules_only:
            rules = (*_rules_in(folder), *rules)
        for name, path, status in _entries(folder):
            is_folder = stat.S_ISDIR(status.st_mode)
            if name in _NEVER or _is_ignored(path + "/" * is_folder, excludes + rules):
                continue
            if is_folder:
                real = os.path.realpath(path)
                if real in ancestors or _has(path, "pyvenv.cfg") or _has(path, "conda-meta"):
                    continue
                if not source.modules_only or _is_importable(name, path, in_package):
                    pending.append((path, in_package or _has(path, "__init__.py"), (*ancestors, real), rules))
                    yield path, status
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


def _rules_in(folder: str) -> _Rules:
    lines: list[str] = []
    rayignore_only = os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") == "1"
    for name in (".rayignore",) if rayignore_only else (".gitignore", ".rayignore"):
        if os.path.isfile(path := os.path.join(folder, name)):
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                lines += file.read().splitlines()
    return ((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))),) if lines else ()


def _is_pattern(line: str) -> bool:
    """Git passes over a line that it cannot read, such as a lone "!"."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_ignored(path: str, rules: _Rules) -> bool:
    verdicts = (patterns.check_file(path[len(folder) :].lstrip("/")).include for folder, patterns in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)
