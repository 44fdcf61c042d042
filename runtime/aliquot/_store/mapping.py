"""A client's access to one of its node's store files: the arena, or the spill file."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from aliquot._core import MappedFile, Pickled, Region, Windows, unpack
from aliquot._store import files
from aliquot._store.claims import Claim, Descriptor, Range, is_claimed, trim_if_abandoned

# Linux allows a process 65,530 mappings by default, and malloc needs its share. Later reads are copies.
_MAX_MAPPINGS = 30_000

_files: set[weakref.ref[StoreFile]] = set()


class DetachedError(Exception):
    """The agent no longer keeps objects in place for this process."""


class StoreFile(MappedFile):
    """Writes and reads objects at the offsets that the agent gives. Safe from any thread.

    It knows which ranges are in use, and claims them when pins stop counting: at a fork, and in `detach`.
    """

    def __init__(self, fd: int, mapped_size: int = 0) -> None:
        """Takes `fd` over. With a `mapped_size` it keeps the file mapped, which is faster for memory."""
        super().__init__(Descriptor(fd))
        self._mapped_size = 0 if files.address_space_limit() else mapped_size
        self._windows_are_due = bool(self._mapped_size)
        self._anchors: list[Region | None] = []  # Of the claims that this process holds.
        self._claimed = self._dropped = 0  # Bytes.
        _files.add(weakref.ref(self, _files.discard))

    def write(self, offset: int, pickled: Pickled) -> None:
        writing = Region.allocate(0)  # Stands for the range, which is in use until this returns.
        file = self._begin_use(writing, offset, pickled.size)
        if not self._mapped_size:
            for part in pickled.parts:
                files.write_at(file.fd, offset + part.offset, memoryview(part))
            return
        region, end = self._shared, offset + pickled.size
        if region is None or region.size < end:  # A fragmented arena grows past its capacity, sparsely.
            region = self._shared = files.map_range(file.fd, 0, max(self._mapped_size, end), shared=True)
        pickled.write_into(region, offset)

    def map_for_writing(self, offset: int, size: int, on_release: Callable[[], None]) -> Region:
        """Memory whose writes reach the file, until `stop_sharing`, a fork, or `detach`."""
        if (file := self._file) is None:
            raise DetachedError
        region = files.map_range(file.fd, offset, size, shared=True, on_release=on_release)
        self._begin_use(region, offset, size)
        region.populate(0, size)
        return region

    def stop_sharing(self, region: Region, offset: int) -> bool:
        """False if that had happened already."""
        return (file := self._file) is not None and region.stop_sharing(file.fd, offset)

    def is_claimed(self, offset: int, size: int) -> bool:
        if (file := self._file) is None:
            raise DetachedError
        return is_claimed(file.fd, offset, size)

    def read(self, offset: int, size: int, on_release: Callable[[], None]) -> Any:
        """Load an object, and call `on_release` when nothing points into the file any more.

        That can be in any thread and inside any allocation, so it must only queue.
        """
        try:
            return unpack(self._view(offset, size, on_release))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold views.
            raise

    def detach(self) -> None:
        """Keep what is in use without the agent's help, and refuse any more reads and writes."""
        if self._detached:
            return
        self._detached = True
        self._unmap()
        self._renew_claim()
        self._follow_views()

    def _unmap(self) -> None:
        if self._windows is not None:
            self._windows.close()
        self._shared, self._windows, self._windows_are_due = None, None, False

    def _view(self, offset: int, size: int, on_release: Callable[[], None]) -> Region:
        """No two reads share an address, so what is written through one shows in no other."""
        if (file := self._file) is None:
            raise DetachedError
        if self._windows_are_due:
            self._windows_are_due = False
            with contextlib.suppress(OSError, MemoryError):
                if files.can_map_privately():  # A fragmented arena grows past its capacity.
                    self._windows = Windows(Region.map(file.fd, 0, 2 * self._mapped_size, shared=False))
        region = windows.open(offset, size, on_release) if (windows := self._windows) else None
        if region is None and len(self._in_use) < _MAX_MAPPINGS:
            region = files.map_range(file.fd, offset, size, shared=False, on_release=on_release)
        if region is not None:
            self._begin_use(region, offset, size)
            return region
        copy = Region.allocate(size)
        files.read_at(file.fd, offset, memoryview(copy))
        on_release()
        if self._detached:
            raise DetachedError
        return copy

    def _begin_use(self, region: Region, offset: int, size: int) -> Descriptor:
        self._note_use(region, offset, size)  # First, so that no claim misses it.
        if (file := self._file) is None or self._detached:
            raise DetachedError
        for claim in self._forks.copy():
            self._protect(claim, {region: (offset, size)})
        return file

    def _views(self) -> dict[Region, Range]:
        return {region: span for ref, span in self._in_use.copy().items() if (region := ref()) is not None}

    def _renew_claim(self) -> None:
        views, file = self._views(), self._file
        self._claimed, self._dropped = sum(size for _, size in views.values()), 0
        if file is not None:
            claim = Claim(file.fd)
            self._protect(claim, views)
            self._anchors = [claim.anchor]
            trim_if_abandoned(file.fd)
        if not views:
            self._file, self._anchors = None, []

    def _follow_views(self) -> None:
        for region, (_, size) in self._views().items():
            weakref.finalize(region, self._on_view_gone, size).atexit = False

    def _on_view_gone(self, size: int, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """A claim shrinks each time that half of it is unused, which keeps the total cost linear."""
        if is_exiting():  # This module's globals may be gone, and the kernel is about to end the claim.
            return
        self._dropped += size
        if 2 * self._dropped >= self._claimed:
            self._renew_claim()

    def _before_fork(self) -> None:
        if (file := self._file) is not None:
            claim = Claim(file.fd)
            self._forks.append(claim)
            self._protect(claim, self._views())

    def _after_fork_in_parent(self) -> None:
        del self._forks[:1]

    def _after_fork_in_child(self) -> None:
        """The child keeps its claim whole, and no descriptor, which a daemon might close behind our back."""
        self._anchors += [claim.anchor for claim in self._forks]
        self._forks, self._file = [], None
        self._unmap()
        if not self._detached:
            self._detached = True
            self._renew_claim()
            self._follow_views()

    def _protect(self, claim: Claim, views: dict[Region, Range]) -> None:
        for region, (offset, _) in views.items():
            self.stop_sharing(region, offset)
        try:
            claim.add(views.values())
        except OSError:  # No descriptor is free, or there are no such locks. Private copies are as safe.
            for region in views:
                region.make_private()


def _for_each_file(action: Callable[[StoreFile], None]) -> Callable[[], None]:
    def hook() -> None:
        for ref in _files.copy():
            if (file := ref()) is not None:
                action(file)

    return hook


os.register_at_fork(
    before=_for_each_file(StoreFile._before_fork),
    after_in_parent=_for_each_file(StoreFile._after_fork_in_parent),
    after_in_child=_for_each_file(StoreFile._after_fork_in_child),
)
