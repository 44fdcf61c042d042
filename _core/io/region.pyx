"""Mapped memory that, unlike Python's mmap, holds no descriptor and says when its last view has gone."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo, PyBuffer_Release, PyBUF_SIMPLE, PyObject_GetBuffer
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy
from posix.mman cimport (
    MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap,
)
from posix.types cimport off_t

cdef extern from "<fcntl.h>" nogil:
    """
    #ifndef MADV_POPULATE_READ
    #define MADV_POPULATE_READ 22
    #endif
    """
    enum: FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, MADV_POPULATE_READ
    int fallocate(int fd, int mode, off_t offset, off_t size)

cdef extern from "io/copying.hpp" namespace "aliquot" nogil:
    const size_t CACHE_LINE
    void touch_pages(char* start, size_t size)
    void copy_bulk(char* target, const char* source, size_t size)


@cython.final
@cython.no_gc
cdef class Region:
    cdef char* start
    cdef readonly Py_ssize_t size
    cdef bint mapped
    cdef void* allocation
    cdef object on_release
    cdef object owner
    cdef object __weakref__

    @staticmethod
    def map(int fd, off_t offset, Py_ssize_t size, *, bint shared, on_release=None):
        cdef Region region = Region.__new__(Region)
        cdef int flags = MAP_NORESERVE | (MAP_SHARED if shared else MAP_PRIVATE)
        cdef void* start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, offset)
        if start == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        region.start, region.size, region.mapped, region.on_release = <char*>start, size, True, on_release
        return region

    @staticmethod
    def borrow(uintptr_t address, Py_ssize_t size, owner):
        cdef Region region = Region.__new__(Region)
        region.start, region.size, region.owner = <char*>address, size, owner
        return region

    @staticmethod
    def allocate(Py_ssize_t size):
        return allocate_region(size)

    @staticmethod
    def copy_of(bytes data not None):
        cdef Region region = allocate_region(len(data))
        memcpy(region.start, <char*>data, region.size)
        return region

    def make_private(self):
        with nogil:
            touch_pages(self.start, self.size)

    def populate(self, Py_ssize_t offset, Py_ssize_t size):
        self.check_range(offset, size)
        with nogil:  # Only a hint: before Linux 5.14 it fails, and the pages fault in one by one.
            madvise(self.start + offset, size, MADV_POPULATE_READ)

    def write(self, Py_ssize_t offset, data):
        cdef Py_buffer source
        PyObject_GetBuffer(data, &source, PyBUF_SIMPLE)
        try:
            self.check_range(offset, source.len)
            if source.len < 1 << 18:  # Taking the GIL back could cost far more than this copy.
                memcpy(self.start + offset, source.buf, source.len)
            else:
                with nogil:
                    copy_bulk(self.start + offset, <const char*>source.buf, source.len)
        finally:
            PyBuffer_Release(&source)

    cdef int check_range(self, Py_ssize_t offset, Py_ssize_t size) except -1:
        if offset < 0 or size < 0 or size > self.size - offset:
            raise ValueError(f"{size} bytes at {offset} do not fit a region of {self.size}")
        return 0

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, 0, flags)

    def __dealloc__(self):
        if self.mapped:
            munmap(self.start, self.size)
        PyMem_Free(self.allocation)
        if self.on_release is not None:
            self.on_release()


cdef Region allocate_region(Py_ssize_t size):
    cdef Region region = Region.__new__(Region)
    region.allocation = PyMem_Malloc(size + CACHE_LINE) if size >= 0 else NULL
    if region.allocation == NULL:
        raise MemoryError
    region.start = <char*>region.allocation + (CACHE_LINE - <uintptr_t>region.allocation % CACHE_LINE)
    region.size = size
    return region


def punch_hole(int fd, off_t offset, off_t size):
    cdef int failed
    with nogil:
        failed = fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size)
    return not failed
