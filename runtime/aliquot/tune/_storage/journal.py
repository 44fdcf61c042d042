"""The results file: one JSON record a line, only ever added to. docs/tune.md describes the format."""

import contextlib
import fcntl
import json
import os
import re
from pathlib import Path
from typing import Any

from aliquot.tune.error import TuneError

FORMAT, VERSION = "aliquot.tune", 2
FILE_NAME = "results.jsonl"

Record = dict[str, Any]


def locate(path: str | os.PathLike[str]) -> Path:
    """The results file, given it or the sweep's folder."""
    found = Path(os.path.abspath(os.path.expanduser(path)))
    return found if found.is_file() else found / FILE_NAME


def read(path: Path) -> list[tuple[int, Record]]:
    """Each record with its line number. The first is the header."""
    try:
        records, _ = _parse(path, path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise TuneError(
            f"{path} does not exist. Give the sweep's folder: its storage_path and its name."
        ) from None
    if not records or records[0][1].get("format") != FORMAT:
        raise TuneError(f"{path} does not begin with the header of an {FORMAT} sweep.")
    if (version := records[0][1].get("version")) not in (1, VERSION):
        raise TuneError(
            f"{path} has format version {version!r}; this aliquot reads 1 and {VERSION}. Upgrade aliquot."
        )
    return records


def _parse(path: Path, content: bytes) -> tuple[list[tuple[int, Record]], int]:
    """Return the records, and the length of the content without a torn last one."""
    records, whole = [], 0
    for number, line in enumerate(content.splitlines(keepends=True), 1):
        try:
            text = line.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise TuneError(f"Line {number} of {path} is not UTF-8. Save the file as UTF-8.") from None
        if text:
            try:
                record = json.loads(text)
            except ValueError as error:
                was_finished = line.endswith(b"\n") and text.rstrip(",").endswith("}")
                if not was_finished and not content[whole + len(line) :].strip():
                    break
                raise damaged(path, number, str(error)) from None
            if not isinstance(record, dict):
                raise damaged(path, number, "it is not a JSON object")
            records.append((number, record))
        whole += len(line)
    return records, whole


def damaged(path: Path, line: int, cause: str) -> TuneError:
    return TuneError(f"Line {line} of {path} is not a valid record: {cause}. Mend or delete that line.")


class Journal:
    """The right to add to a results file, which one process holds at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise TuneError(
                f"Another process is running the sweep in {path.parent}. Let it end first."
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks.

    def mend(self) -> None:
        """Cut off a torn last record, so that the next one starts on a line of its own."""
        content = self.path.read_bytes()
        _, whole = _parse(self.path, content)
        self._file.truncate(whole)
        if not content[:whole].endswith(b"\n"):
            self._file.write(b"\n")

    def upgrade(self) -> None:
        """Version 2 only adds kinds of record, so one digit of the header is all that changes."""
        with self.path.open("r+b") as file:
            header = next(line for line in file if FORMAT.encode() in line)
            if old := re.search(rb'"version"\s*:\s*(1)\b', header):
                file.seek(old.start(1) - len(header), os.SEEK_CUR)
                file.write(b"%d" % VERSION)

    def append(self, *records: Record) -> None:
        """Hand the records to the kernel in one write, after which no death of ours can lose them."""
        data = "".join(json.dumps(record) + "\n" for record in records).encode()
        while data:
            data = data[self._file.write(data) :]

    def close(self) -> None:
        with self._file, contextlib.suppress(OSError):
            os.fsync(self._file.fileno())
            fcntl.flock(self._file, fcntl.LOCK_UN)  # A forked child may hold a copy of the descriptor.
