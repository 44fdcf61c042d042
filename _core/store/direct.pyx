# The common case of a large value: it is written in a free slot and read through a window, and no bytecode
# runs for either. A large copy empties the caches, so each line of Python around it would cost several
# times its usual price. Whatever is refused here goes to `Blobs`, which can map memory and ask the agent.

from cpython.weakref cimport PyWeakref_NewRef
from posix.fcntl cimport F_GETLK, F_UNLCK, F_WRLCK, SEEK_SET, fcntl, flock


cdef class MappedFile:
    """The part of `StoreFile` that compiled code needs."""

    cdef public object _file
    cdef public Region _shared
    cdef public Windows _windows
    cdef public list _forks
    cdef public bint _detached
    cdef readonly dict _in_use
    cdef object end_use

    def __init__(self, file):
        self._file, self._forks, self._in_use = file, [], {}
        self.end_use = self._in_use.pop

    cpdef _note_use(self, Region region, Py_ssize_t offset, Py_ssize_t size):
        self._in_use[PyWeakref_NewRef(region, self.end_use)] = offset, size

    cdef bint try_use(self, Region region, Py_ssize_t offset, Py_ssize_t size) except -1:
        self._note_use(region, offset, size)  # First, so that no claim misses it.
        return not (self._detached or self._forks)

    cdef bint try_write(self, Py_ssize_t offset, Pickled pickled) except -1:
        cdef Region shared = self._shared, writing = Region.__new__(Region)
        file = self._file
        if shared is None or file is None or shared.size < offset + pickled.size:
            return False
        if is_locked(file.fd, offset, pickled.size) or not self.try_use(writing, offset, pickled.size):
            return False
        pickled.write_into(shared, offset)
        return True

    cdef Region try_view(self, SlotPin pin, bint only_plain):
        cdef Windows windows = self._windows
        cdef Region window = None if windows is None else windows.open(pin.offset, pin.size, None)
        if window is None:
            return None
        window.owner = pin
        if only_plain and not is_silent(window.start, window.size):
            window.is_unread = True
            return None
        return window if self.try_use(window, pin.offset, pin.size) else None


cdef bint is_locked(int fd, off_t offset, off_t size) noexcept:
    """Whether a process has a claim on the range."""
    cdef flock lock
    lock.l_type, lock.l_whence, lock.l_start, lock.l_len = F_WRLCK, SEEK_SET, offset, size
    return fcntl(fd, F_GETLK, &lock) == 0 and lock.l_type != F_UNLCK


@cython.final
cdef class DirectStore:
    cdef ClientSlots slots
    cdef MappedFile arena
    cdef Ids ids
    cdef str node
    cdef dict drafts

    def __init__(self, ClientSlots slots not None, MappedFile arena not None, Ids ids not None, node, drafts):
        self.slots, self.arena, self.ids, self.node, self.drafts = slots, arena, ids, node, drafts

    cpdef LocalBlob write(self, Pickled pickled):
        if pickled is None or self.arena._shared is None:
            return None
        cdef LocalBlob blob = self.slots.take(self.ids.take(), pickled.size)
        if blob is not None and self.arena.try_write(blob.offset, pickled) and blob.end_writing():
            return blob
        return None

    cpdef Region view(self, int64_t blob, bint only_plain=False):
        cdef SlotPin pin = self.slots.pin(blob)
        return None if pin is None else self.arena.try_view(pin, only_plain)

    cdef LocalBlob write_unless_drafted(self, Pickled pickled):
        return None if self.drafts else self.write(pickled)

    cdef tuple payload_for(self, int kind, LocalBlob blob):
        id = blob._id
        return kind, (id, self.node, blob.size), (id,)


cdef plain_data(DirectStore store, tuple payload):
    """What `unpack` turns into the payload's value without running any bytecode, or None."""
    if payload[0] == PICKLED_KIND:
        return payload[1] if is_silent(<bytes?>payload[1], len(payload[1])) else None
    if payload[0] == STORED_KIND and store is not None:
        return store.view(payload[1][0], True)
    return None
