"""Reading, writing and mapping the store's two files, with errors that name the limit at fault."""

from __future__ import annotations

import errno
import os
import resource
from collections.abc import Callable

from aliquot._core import Region
from aliquot._store.layout import Chunk

_STRICT_ACCOUNTING = "2"


def map_range(
    fd: int, offset: int, size: int, *, shared: bool, on_release: Callable[[], None] | None = None
) -> Region:
    try:
        return Region.map(fd, offset, size, shared=shared, on_release=on_release)
    except OSError as error:
        limit = address_space_limit()
        if error.errno != errno.ENOMEM or limit is None:
            raise
        raise MemoryError(
            f"An object of {size:,} bytes does not fit in this process's address space, which `ulimit -v` "
            f"limits to {limit:,} bytes. Raise that limit, or keep fewer arrays at once."
        ) from None


def can_map_privately() -> bool:
    """Whether a private mapping costs nothing until it is written to, however large it is."""
    try:
        with open("/proc/sys/vm/overcommit_memory") as setting:
            return setting.read().strip() != _STRICT_ACCOUNTING and _soft_limit(resource.RLIMIT_DATA) is None
    except OSError:
        return False


def address_space_limit() -> int | None:
    return _soft_limit(resource.RLIMIT_AS)


def file_size_limit() -> int | None:
    """It applies to shared memory too."""
    return _soft_limit(resource.RLIMIT_FSIZE)


def reason_of(error: OSError) -> str:
    limit = file_size_limit()
    if error.errno == errno.EFBIG and limit is not None:
        return f"`ulimit -f` limits a file to {limit:,} bytes"
    return str(error.strerror)


def write_at(fd: int, position: int, data: Chunk) -> None:
    view, done = memoryview(data), 0
    while done < len(view):
        done += os.pwrite(fd, view[done:], position + done)


def read_at(fd: int, position: int, target: memoryview) -> None:
    done = 0
    while done < len(target):
        count = os.preadv(fd, [target[done:]], position + done)
        if not count:
            raise OSError(errno.EIO, "The file is shorter than what was written to it")
        done += count


def _soft_limit(kind: int) -> int | None:
    limit = resource.getrlimit(kind)[0]
    return None if limit == resource.RLIM_INFINITY else limit
