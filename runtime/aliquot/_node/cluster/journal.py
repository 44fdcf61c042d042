"""The folder in which a head keeps what its successor needs.

`journal.sqlite3` has one table of rows, each a kind, a key and a value, the last two in msgpack. The head
holds its lock for as long as it lives. `epoch` names the latest head to open it. That is a file apart, which
an older head can read even if its own lock has lapsed, as happens on a network file system.
"""

from __future__ import annotations

import logging
import os
import secrets
import shutil
import sqlite3
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from aliquot._control.restart.rows import Rows, Writes
from aliquot._core import decode_message, encode_message
from aliquot._wire.specs import Epoch

FORMAT = 1
_APPLICATION = int.from_bytes(b"aliq", "big")
_LOCK_SECONDS = 2.0  # The last head may be in the middle of dying.
_MOST_TOKENS = 100
_DELETE = "DELETE FROM rows WHERE kind = ? AND key = ?"
# A row that is changed keeps its place in the order.
_PUT = "INSERT INTO rows VALUES (?, ?, ?) ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value"

log = logging.getLogger("aliquot")


class Journal:
    def __init__(self, folder: str | None, lease: float) -> None:
        """Begin a new epoch. With no folder, nothing is kept. Raises ValueError if it cannot be opened."""
        self.folder = Path(folder) if folder else None
        self._database: sqlite3.Connection | None = None
        self.rows: Rows = defaultdict(dict)  # As they were found.
        try:
            if self.folder is not None:
                self._open(self.folder)
            self._begin_epoch(lease)
        except (OSError, ValueError, TypeError, KeyError, sqlite3.Error) as error:
            self.close()
            raise ValueError(_explain(str(folder), error)) from None

    def write(self, writes: Writes) -> None:
        """All or none of them survive a kill. A machine's loss of power spares only what `sync` has seen."""
        try:
            self._commit(writes)
        except sqlite3.Error as error:  # A full disk need not end the work that is running.
            log.error(
                "aliquot: the journal in %s cannot be written (%s), so it is dropped. The cluster goes on, "
                "but will not outlive this head.",
                *(self.folder, error),
            )
            self.discard()

    def sync(self) -> bool:
        """Wait for the disk, and return whether this head still leads. Any thread may call this."""
        if (folder := self.folder) is None:
            return True
        with suppress(OSError), open(folder / "journal.sqlite3-wal", "rb") as changes:
            os.fsync(changes.fileno())
        if self._is_taken_over(folder):
            return False
        with suppress(OSError):
            os.utime(folder / "epoch")
        return True

    def close(self) -> None:
        database, self._database = self._database, None
        if database is not None:
            with suppress(sqlite3.Error):
                database.close()

    def discard(self) -> None:
        """Have the next head begin a new cluster. A journal that a later head has opened is left to it."""
        if self.folder is not None and not self._is_taken_over(self.folder):
            folder, self.folder = self.folder, None
            remove(folder)
        self.close()

    def _is_taken_over(self, folder: Path) -> bool:
        try:
            return (folder / "epoch").read_bytes() != self.epoch.token.encode()
        except OSError:
            return False

    def _open(self, folder: Path) -> None:
        path = folder / "journal.sqlite3"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):  # It holds jobs' environments and code.
            path.touch(mode=0o600, exist_ok=False)
        database = self._database = sqlite3.connect(path, timeout=_LOCK_SECONDS)
        database.execute("PRAGMA locking_mode = EXCLUSIVE")  # WAL then needs no shared memory, as on NFS.
        database.execute("BEGIN EXCLUSIVE")
        marks = [
            database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        ]
        if not database.execute("SELECT * FROM sqlite_master").fetchone():
            database.execute("CREATE TABLE rows (kind TEXT, key BLOB, value BLOB, PRIMARY KEY (kind, key))")
            database.execute(f"PRAGMA application_id = {_APPLICATION}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
        elif marks[0] != _APPLICATION:
            raise ValueError("it is the database of another program")
        elif marks[1] != FORMAT:
            raise ValueError(f"it has format {marks[1]}, and this version of aliquot reads format {FORMAT}")
        database.commit()
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        for kind, key, value in database.execute("SELECT kind, key, value FROM rows ORDER BY rowid"):
            self.rows[kind][decode_message(key)] = decode_message(value)

    def _begin_epoch(self, lease: float) -> None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        last = self.rows["head"].get("epoch") or {"cluster": name, "number": 0, "tokens": (), "lease": lease}
        self.epoch = Epoch(last["cluster"], last["number"] + 1, secrets.token_hex(8))
        self.tokens = (*last["tokens"][-_MOST_TOKENS:], self.epoch.token)  # Of this head and its forerunners.
        self.longest_lease: float = max(last["lease"], lease)
        row = {"cluster": last["cluster"], "number": self.epoch.number, "tokens": self.tokens}
        self._commit({("head", "epoch"): row | {"lease": self.longest_lease}})
        if self.folder is not None:
            (self.folder / "epoch.new").write_text(self.epoch.token)
            (self.folder / "epoch.new").replace(self.folder / "epoch")

    def _commit(self, writes: Writes) -> None:
        if self._database is None or not writes:
            return
        with self._database as database:
            for (kind, key), value in writes.items():
                if value is None:
                    database.execute(_DELETE, (kind, encode_message(key)))
                else:
                    database.execute(_PUT, (kind, encode_message(key), encode_message(value)))


def age_of(folder: Path) -> float:
    """The seconds since a head last used the folder, or 0 if none has."""
    try:
        return time.time() - (folder / "epoch").stat().st_mtime
    except OSError:
        return 0.0


def remove(folder: Path) -> None:
    """Only what a head puts there: the folder may be a volume, with other things in it."""
    shutil.rmtree(folder / "journal-code", ignore_errors=True)
    for name in ("journal.sqlite3", "journal.sqlite3-wal", "epoch", "epoch.new"):
        with suppress(OSError):
            (folder / name).unlink()
    with suppress(OSError):
        folder.rmdir()


def _explain(folder: str, error: Exception) -> str:
    if "locked" in str(error):
        return f"Another head is using the journal in {folder}. Stop that head, or give another --journal."
    if isinstance(error, FileExistsError | NotADirectoryError):
        return f"The journal cannot be kept in {folder}, which is not a folder. Give another --journal."
    is_damaged = isinstance(error, TypeError | KeyError)
    reason = "a row is damaged" if is_damaged else getattr(error, "strerror", None) or error
    return (
        f"The journal in {folder} cannot be opened: {reason}. Give another --journal, or to begin a new "
        f"cluster delete journal.sqlite3 there."
    )
