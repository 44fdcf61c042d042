# How a pickle stream and its out-of-band buffers lie in one run of bytes:
#
#   header | one entry per buffer | pickle stream | buffers
#
# A buffer that is read in place begins on a 64-byte boundary.

from cpython.buffer cimport PyBUF_ANY_CONTIGUOUS, PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.string cimport memset

import pickle

cdef enum:
    BARE_PICKLE = 0x80  # The first byte of a value that is a pickle stream and nothing else.
    LAYOUT_MAGIC = 0x324F5141  # "AQO2". The digit is the format's version.
    INLINE_BYTES = 100 * 1024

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

    def build_around(self, Region region not None, Py_ssize_t offset):
        cdef Part part
        cdef Py_ssize_t at, covered = 0, others = self.size
        cdef list inside = []
        for part in self.buffers:
            at = part.start - region.start
            if part.size > INLINE_BYTES and 0 <= at <= region.size - part.size and at % CACHE_LINE == 0:
                inside.append(part)
                covered += part.size
        if not inside or 2 * covered < region.size or others - covered + CACHE_LINE * len(self.buffers) > offset:
            return False
        for part in inside:
            part.is_in_place, part.offset = True, offset + (part.start - region.start)
        self.lay_out()
        self.size = offset + region.size
        return True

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

    def write_into(self, Region region not None, Py_ssize_t offset):
        cdef BulkCopy copy
        cdef Part part
        region.check_range(offset, self.size)
        for part in self.parts_to_write():
            copy.add(region.start + offset + part.offset, part.start, part.size)
        run_copy(&copy)


def unpack(data):
    cdef Part whole = part_of(data)
    if whole.size and <unsigned char>whole.start[0] == BARE_PICKLE:
        return unpickle(data)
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
    return unpickle(PyMemoryView_FromMemory(whole.start + end, header.stream_size, PyBUF_READ), buffers=buffers)
