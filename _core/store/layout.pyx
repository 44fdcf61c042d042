# How a pickle stream and its out-of-band buffers lie in one run of bytes:
#
#   header | one entry per buffer | pickle stream | buffers
#
# A buffer that is read in place begins on a 64-byte boundary. A small value with no buffers is its stream alone.

from cpython.buffer cimport PyBUF_ANY_CONTIGUOUS, PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.string cimport memset

import pickle

cdef enum:
    # The first byte of each kind of stream.
    PICKLE_STREAM = 0x80
    PLAIN_STREAM = 0x01
    LAYOUT_MAGIC = 0x324F5141  # "AQO2". The digit is the format's version.
    INLINE_BYTES = 100 * 1024
    TINY_BYTES = 512  # Cheaper to copy than to keep track of, however many there are.

cdef enum Access:  # What the reader gets of a buffer.
    READ_ONLY_VIEW
    WRITABLE_VIEW
    OWN_COPY

cdef struct LayoutHeader:
    uint32_t magic, buffers
    uint64_t stream_size

cdef struct LayoutEntry:
    uint64_t offset, size, access

INLINE_LIMIT = INLINE_BYTES

cdef object unpickle = pickle.loads


cdef bint admit_copy(Py_ssize_t* copied, Py_ssize_t size) noexcept:
    """Say whether the reader gets a copy of `size` more bytes of one value, and count them if so."""
    if size > TINY_BYTES and copied[0] + size > INLINE_BYTES:
        return False
    copied[0] += size
    return True


cdef inline Access access_in_place(Py_ssize_t size) noexcept:
    return WRITABLE_VIEW if size <= INLINE_BYTES else READ_ONLY_VIEW


@cython.no_gc
@cython.final
cdef class Part:
    """Memory of a value that is being pickled, and where in the run of bytes it goes."""

    cdef char* start
    cdef readonly Py_ssize_t size, offset
    cdef Access access
    cdef bint is_in_place
    cdef readonly object source
    cdef Py_buffer view

    cdef int point_at(self, source, int flags) except -1:
        PyObject_GetBuffer(source, &self.view, flags)
        self.start, self.size, self.source = <char*>self.view.buf, self.view.len, source
        return 0

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, 0, flags)

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef Part part_of(source):
    cdef Part part = Part.__new__(Part)
    part.point_at(source, PyBUF_ANY_CONTIGUOUS)
    return part


@cython.final
cdef class Pickled:
    cdef Part header
    cdef list stream, buffers
    cdef readonly Py_ssize_t size

    @staticmethod
    def of_bytes(bytes data not None):
        cdef Pickled pickled = Pickled.__new__(Pickled)
        pickled.header, pickled.stream, pickled.buffers, pickled.size = part_of(data), [], [], len(data)
        return pickled

    @property
    def parts(self):
        return self.parts_to_write()

    cdef list parts_to_write(self):
        return [self.header, *self.stream, *[part for part in self.buffers if not (<Part>part).is_in_place]]

    cdef int lay_out(self) except -1:
        """Give each part that is not in place an offset, and the header its entries."""
        cdef Py_ssize_t end = sizeof(LayoutHeader) + sizeof(LayoutEntry) * len(self.buffers)
        self.header = part_of(PyBytes_FromStringAndSize(NULL, end))
        cdef LayoutHeader* header = <LayoutHeader*>self.header.start
        cdef LayoutEntry* entry = <LayoutEntry*>(header + 1)
        cdef Part part
        for part in self.stream:
            part.offset = end
            end += part.size
        header.magic, header.buffers, header.stream_size = LAYOUT_MAGIC, len(self.buffers), end - self.header.size
        for part in self.buffers:
            if not part.is_in_place:
                if part.access != OWN_COPY:
                    end += -end & (CACHE_LINE - 1)
                part.offset = end
                end += part.size
            entry.offset, entry.size, entry.access = part.offset, part.size, part.access
            entry += 1
        self.size = end
        return 0

    def can_build_around(self, Region region not None, Py_ssize_t offset):
        cdef list inside = self.buffers_in(region)
        if would_share_writes(inside):
            return False
        cdef Py_ssize_t covered = sum([part.size for part in inside])
        cdef Py_ssize_t rest = self.size - covered + CACHE_LINE * len(self.buffers)
        return 2 * covered >= region.size and rest <= offset

    def build_around(self, Region region not None, Py_ssize_t offset):
        cdef Part part
        for part in self.buffers_in(region):
            part.is_in_place, part.offset = True, offset + (part.start - region.start)
        self.lay_out()
        self.size = offset + region.size

    cdef list buffers_in(self, Region region):
        cdef Part part
        cdef Py_ssize_t at
        cdef list inside = []
        for part in self.buffers:
            at = part.start - region.start
            if part.size > INLINE_BYTES and 0 <= at <= region.size - part.size and at % CACHE_LINE == 0:
                inside.append(part)
        return inside

    cpdef bytes tobytes(self):
        cdef bytes data = PyBytes_FromStringAndSize(NULL, self.size)
        cdef char* target = PyBytes_AS_STRING(data)
        cdef Py_ssize_t end = 0
        cdef Part part
        for part in self.parts_to_write():
            memset(target + end, 0, part.offset - end)
            memcpy(target + part.offset, part.start, part.size)
            end = part.offset + part.size
        return data

    cpdef write_into(self, Region region, Py_ssize_t offset):
        cdef BulkCopy copy
        cdef Part part
        if region is None:
            raise TypeError("There is no region to write into.")
        region.check_range(offset, self.size)
        region.populate_once(offset, self.size)
        for part in self.parts_to_write():
            copy.add(region.start + offset + part.offset, part.start, part.size)
        run_copy(&copy)


cdef bint would_share_writes(list parts) except -1:
    """Whether what a reader writes to one of these would show in another, if they stayed where they are."""
    cdef Part part, other
    for part in parts:
        if part.access == WRITABLE_VIEW:
            for other in parts:
                if other is not part and -other.size < other.start - part.start < part.size:
                    return True
    return False


cdef assemble(list stream, list buffers):
    """Bytes, if the value fits in a message."""
    if len(stream) == 1 and not buffers and len(stream[0]) <= INLINE_BYTES:
        return stream[0]
    cdef Pickled pickled = Pickled.__new__(Pickled)
    pickled.stream, pickled.buffers = [part_of(chunk) for chunk in stream], buffers
    pickled.lay_out()
    return pickled.tobytes() if pickled.size <= INLINE_BYTES else pickled


cpdef unpack(data):
    cdef Part whole = part_of(data)
    if whole.size and <unsigned char>whole.start[0] == PICKLE_STREAM:
        return unpickle(data)
    if whole.size and whole.start[0] == PLAIN_STREAM:
        return read_plain(whole.start, whole.size, [])
    cdef LayoutHeader header
    cdef LayoutEntry entry
    cdef size_t size = whole.size, end = sizeof(header)
    header.magic = 0
    if size >= end:
        memcpy(&header, whole.start, end)
    if header.magic != LAYOUT_MAGIC or end + sizeof(entry) * header.buffers + header.stream_size > size:
        raise pickle.UnpicklingError("A stored object does not begin with a header of this version.")
    cdef list buffers = []
    view = None
    for _ in range(header.buffers):
        memcpy(&entry, whole.start + end, sizeof(entry))
        end += sizeof(entry)
        if entry.offset > size or entry.size > size - entry.offset:
            raise pickle.UnpicklingError("A stored object is shorter than its header says.")
        if entry.access == OWN_COPY:
            buffers.append(copy_to_region(whole.start + entry.offset, entry.size))
            continue
        if view is None:
            view = memoryview(copy_to_region(whole.start, size) if whole.view.readonly else data)
        buffer = view[entry.offset : entry.offset + entry.size]
        buffers.append(buffer if entry.access == WRITABLE_VIEW else buffer.toreadonly())
    if header.stream_size and whole.start[end] == PLAIN_STREAM:
        return read_plain(whole.start + end, header.stream_size, buffers)
    return unpickle(PyMemoryView_FromMemory(whole.start + end, header.stream_size, PyBUF_READ), buffers=buffers)
