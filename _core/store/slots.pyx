# The table of slots, as a client and as the agent see it. slots.hpp has the protocol.

from cpython.object cimport PyObject
from libcpp.atomic cimport atomic
from libcpp.unordered_map cimport unordered_map
from posix.mman cimport MADV_DONTFORK
from posix.stat cimport fstat, struct_stat

import functools

cdef extern from "store/slots.hpp" nogil:
    const int SLOT_COUNT "aliquot::SharedSlots::SLOTS"
    const int NO_SLOT "aliquot::SharedSlots::NONE"
    const int64_t NO_HOLDER "aliquot::SharedSlots::NOBODY"
    const int64_t RETIRED_SLOT "aliquot::SharedSlots::RETIRED"

    cppclass SharedSlots "aliquot::SharedSlots":
        atomic[int] opened
        atomic[bint] is_closed
        atomic[int64_t]* holder
        atomic[int64_t]* room
        atomic[int64_t]* offset
        atomic[int64_t]* size
        atomic[int64_t]* latest_blob
        atomic[int]* cells_used
        atomic[bint]* was_read
        atomic[int64_t]** readers
        int best_fit(int64_t wanted)
        int begin_writing(int64_t blob, int64_t wanted, int64_t client)
        bint end_writing(int slot, int64_t blob)
        bint hand_over(int slot, int64_t blob, int64_t client)
        bint release(int slot, int64_t blob, int64_t client)
        int find(int64_t blob)
        bint is_held(int slot, int64_t blob)
        int pin(int slot, int64_t blob, int64_t client)
        void unpin(int slot, int cell, int64_t client)
        bint is_read(int slot)
        void open(int slot, int64_t start, int64_t width)
        void keep(int slot, int64_t blob, int64_t length)
        int64_t adopt(int slot, int64_t blob)
        bint withdraw(int slot)
        void free(int slot)
        bint retire(int slot)
        void forget(int64_t client)

cdef object partial = functools.partial  # A blob may outlive the module's globals.

MOST_SLOTS = SLOT_COUNT
SLOT_TABLE_SIZE = sizeof(SharedSlots)


cdef SharedSlots* map_slots(int fd, off_t offset) noexcept:
    """NULL if the file has no table, or this process no room for it."""
    cdef struct_stat file
    if fstat(fd, &file) or file.st_size < offset + <off_t>sizeof(SharedSlots):
        return NULL
    cdef void* start = mmap(NULL, sizeof(SharedSlots), PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset)
    if start == MAP_FAILED:
        return NULL
    madvise(start, sizeof(SharedSlots), MADV_DONTFORK)
    return <SharedSlots*>start


@cython.final
cdef class ClientSlots:
    cdef SharedSlots* mapped
    cdef int fd  # Until the table is mapped, at its first use.
    cdef off_t offset
    cdef int64_t client
    cdef unsigned long forks
    cdef unordered_map[int64_t, PyObject*] blobs  # Those that are local. Each takes itself out.
    cdef object defer, discard, export

    def __init__(self, int fd, off_t offset, int64_t client, defer, discard, export):
        self.fd, self.offset, self.client, self.forks = fd, offset, client, forks_so_far
        self.defer, self.discard, self.export = defer, discard, export

    def __dealloc__(self):
        self.unmap()

    def detach(self):
        self.unmap()

    cdef void unmap(self) noexcept:
        if self.mapped and self.forks == forks_so_far:
            munmap(self.mapped, sizeof(SharedSlots))
        self.mapped = NULL
        self.fd = -1

    cdef SharedSlots* table(self) noexcept:
        if self.forks != forks_so_far:  # A child must not undo what its parent holds.
            return NULL
        if self.fd >= 0:
            self.mapped, self.fd = map_slots(self.fd, self.offset), -1
        return self.mapped

    cpdef LocalBlob take(self, int64_t id, int64_t size):
        cdef SharedSlots* table = self.table()
        cdef LocalBlob blob = self.new_blob(id, size)
        if table == NULL or (slot := table.begin_writing(id, size, self.client)) == NO_SLOT:
            return None
        blob.slot, blob.is_local = slot, True
        blob.offset = table.offset[blob.slot].load()
        return blob

    cpdef LocalBlob take_over(self, int64_t id, int64_t size):
        cdef LocalBlob blob = self.new_blob(id, size)
        blob.slot, blob.is_local = self.slot_holding(id), True
        self.blobs[id] = <PyObject*>blob
        return blob

    cdef int slot_holding(self, int64_t id) noexcept:
        """NO_SLOT if the agent has adopted the blob."""
        cdef SharedSlots* table = self.table()
        cdef int slot = table.find(id) if table else NO_SLOT
        return slot if slot != NO_SLOT and table.is_held(slot, id) else NO_SLOT

    def find(self, int64_t id):
        return <object>self.blobs[id] if self.blobs.count(id) else None

    def all(self):
        cdef list found = []
        for entry in self.blobs:
            found.append(<object>entry.second)
        return found

    cpdef SlotPin pin(self, int64_t id):
        cdef SharedSlots* table = self.table()
        cdef SlotPin pin = SlotPin.__new__(SlotPin)
        pin.slot = table.find(id) if table else NO_SLOT
        if pin.slot == NO_SLOT:
            return None
        pin.cell = table.pin(pin.slot, id, self.client)
        if pin.cell == NO_SLOT:
            return None
        pin.slots, pin.offset, pin.size = self, table.offset[pin.slot].load(), table.size[pin.slot].load()
        return pin

    cdef LocalBlob new_blob(self, int64_t id, int64_t size):
        cdef LocalBlob blob = LocalBlob.__new__(LocalBlob)
        blob.slots, blob._id, blob.size, blob.slot = self, id, size, NO_SLOT
        return blob


@cython.no_gc
@cython.final
cdef class LocalBlob:
    cdef ClientSlots slots
    cdef readonly int slot
    cdef readonly int64_t _id, offset, size
    cdef readonly bint is_local
    cdef readonly object reference

    cpdef bint end_writing(self) except -1:
        cdef SharedSlots* table = self.slots.table()
        self.slots.blobs[self._id] = <PyObject*>self
        return table != NULL and table.end_writing(self.slot, self._id)

    cpdef bint hand_over(self, int64_t client) except -1:
        cdef SharedSlots* table = self.slots.table()
        if not (table and self.is_local and self.slot != NO_SLOT and table.hand_over(self.slot, self._id, client)):
            return False
        self.is_local = False
        self.unlist()
        return True

    def become(self, reference):
        if not self.is_local:
            return False
        self.is_local, self.reference = False, reference
        self.unlist()
        return True

    def release(self):
        self.let_go()

    cdef let_go(self):
        self.unlist()
        if not self.is_local:
            return
        self.is_local = False
        cdef SharedSlots* table = self.slots.table()
        if not (table and self.slot != NO_SLOT and table.release(self.slot, self._id, self.slots.client)):
            if self.slots.defer is not None:  # The collector may have been there first.
                self.slots.defer(partial(self.slots.discard, self._id))

    cdef void unlist(self) noexcept:
        if self.slots.blobs.count(self._id) and self.slots.blobs[self._id] == <PyObject*>self:
            self.slots.blobs.erase(self._id)

    def __dealloc__(self):
        if self.slots is not None:
            self.let_go()

    def __reduce__(self):
        return self.slots.export(self)


@cython.no_gc
@cython.final
cdef class SlotPin:
    cdef ClientSlots slots
    cdef int slot, cell
    cdef readonly int64_t offset, size

    def release(self):
        self.let_go()

    cdef void let_go(self) noexcept:
        if self.slots is None:
            return
        cdef SharedSlots* table = self.slots.table()
        if table:
            table.unpin(self.slot, self.cell, self.slots.client)
        self.slots = None

    def __dealloc__(self):
        self.let_go()


@cython.final
cdef class SlotTable:
    cdef SharedSlots* table

    def __cinit__(self, int fd, off_t offset):
        self.table = map_slots(fd, offset)
        if self.table == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.table:
            munmap(self.table, sizeof(SharedSlots))

    def open(self, int slot, int64_t offset, int64_t room):
        self.table.open(slot, offset, room)

    def keep(self, int slot, int64_t blob, int64_t size):
        self.table.keep(slot, blob, size)

    def adopt(self, int slot, int64_t blob):
        return self.table.adopt(slot, blob)

    def withdraw(self, int slot):
        return self.table.withdraw(slot)

    def free(self, int slot):
        self.table.free(slot)

    def retire(self, int slot):
        return self.table.retire(slot)

    def forget(self, int64_t client):
        self.table.forget(client)

    def close(self):
        self.table.is_closed.store(True)

    def find(self, int64_t blob):
        return None if (slot := self.table.find(blob)) == NO_SLOT else slot

    def best_fit(self, int64_t size):
        return None if (slot := self.table.best_fit(size)) == NO_SLOT else slot

    def size_in(self, int slot):
        return self.table.size[slot].load()

    def free_slots(self):
        cdef dict found = {}
        cdef int slot
        for slot in range(self.table.opened.load()):
            if self.table.holder[slot].load() == NO_HOLDER:
                found[slot] = self.table.latest_blob[slot].load()
        return found

    def taken_slots(self):
        cdef dict found = {}
        cdef int slot
        for slot in range(self.table.opened.load()):
            if self.table.holder[slot].load() > 0:
                found[slot] = self.table.latest_blob[slot].load()
        return found

    def finished_slots(self):
        cdef list found = []
        cdef int slot
        for slot in range(self.table.opened.load()):
            if self.table.holder[slot].load() == RETIRED_SLOT and not self.table.is_read(slot):
                found.append(slot)
        return found

    def count_retired(self):
        cdef int slot, count = 0
        for slot in range(self.table.opened.load()):
            count += self.table.holder[slot].load() == RETIRED_SLOT
        return count

    def idle_bytes(self):
        cdef int64_t holder, total = 0
        cdef int slot
        for slot in range(self.table.opened.load()):
            holder = self.table.holder[slot].load()
            if (holder == NO_HOLDER or holder == RETIRED_SLOT) and not self.table.is_read(slot):
                total += self.table.room[slot].load()
        return total

    def readers(self):
        cdef dict found = {}
        cdef int64_t client
        cdef int slot, cell
        for slot in range(self.table.opened.load()):
            for cell in range(self.table.cells_used[slot].load()):
                if client := self.table.readers[slot][cell].load():
                    found.setdefault(slot, []).append(client)
        return found

    def take_recently_read(self):
        cdef list found = []
        cdef int slot
        for slot in range(self.table.opened.load()):
            if self.table.was_read[slot].load():
                self.table.was_read[slot].store(False)
                found.append(self.table.latest_blob[slot].load())
        return found
