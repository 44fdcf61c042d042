"""Mapped memory that, unlike Python's mmap, holds no descriptor and says when its last view has gone."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo, PyBuffer_Release, PyBUF_SIMPLE, PyObject_GetBuffer
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy
from libcpp.vector cimport vector
from posix.mman cimport (
    MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap,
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

    cppclass BulkCopy:
        size_t total
        void add(char* target, const char* source, size_t size) except +
        void run()

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*before)() noexcept, void (*in_parent)() noexcept, void (*in_child)() noexcept)

cdef enum:
    GRANULE = 1 << 18

# By this an object knows that it was inherited. Python's own hooks run later than some finalizers.
cdef unsigned long forks_so_far = 0


cdef void count_fork() noexcept nogil:
    global forks_so_far
    forks_so_far += 1


pthread_atfork(NULL, NULL, count_fork)


@cython.final
@cython.no_gc
cdef class Region:
    cdef char* start
    cdef readonly Py_ssize_t size
    cdef bint mapped, shared
    cdef bint is_unread  # A window that the program never saw.
    cdef vector[bint] populated  # By granule.
    cdef void* allocation
    cdef Windows windows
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
        region.shared = shared
        return region

    @staticmethod
    def borrow(uintptr_t address, Py_ssize_t size, owner):
        cdef Region region = Region.__new__(Region)
        region.start, region.size, region.owner = <char*>address, size, owner
        return region

    @staticmethod
    def allocate(Py_ssize_t size):
        return allocate_region(size)

    def stop_sharing(self, int fd, off_t offset):
        cdef int flags = MAP_FIXED | MAP_NORESERVE | MAP_PRIVATE
        if not self.shared:
            return False
        if mmap(self.start, self.size, PROT_READ | PROT_WRITE, flags, fd, offset) == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.shared = False
        return True

    def make_private(self):
        with nogil:
            touch_pages(self.start, self.size)

    def populate(self, Py_ssize_t offset, Py_ssize_t size):
        self.check_range(offset, size)
        with nogil:  # Only a hint: before Linux 5.14 it fails, and the pages fault in one by one.
            madvise(self.start + offset, size, MADV_POPULATE_READ)

    cdef int populate_once(self, Py_ssize_t offset, Py_ssize_t size) except -1:
        """Doing it again would add a third to the cost of a write."""
        cdef size_t granule, end = (offset + size) // GRANULE + 1
        cdef bint is_due = False
        if self.populated.size() < end:
            self.populated.resize(end)
        for granule in range(offset // GRANULE, end):
            is_due |= not self.populated[granule]
            self.populated[granule] = True
        if is_due:
            self.populate(offset, size)
        return 0

    cdef int check_range(self, Py_ssize_t offset, Py_ssize_t size) except -1:
        if offset < 0 or size < 0 or size > self.size - offset:
            raise ValueError(f"{size} bytes at {offset} do not fit a region of {self.size}")
        return 0

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, 0, flags)

    def __dealloc__(self):
        if self.mapped:
            munmap(self.start, self.size)
        elif self.windows is not None:
            self.windows.shut(self.start, self.size, self.is_unread)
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


cdef Region copy_to_region(const char* source, Py_ssize_t size):
    cdef Region region = allocate_region(size)
    memcpy(region.start, source, size)
    return region


cdef void run_copy(BulkCopy* copy) noexcept:
    if copy.total < 1 << 18:  # Taking the GIL back could cost far more than this copy.
        copy.run()
    else:
        with nogil:
            copy.run()


def punch_hole(int fd, off_t offset, off_t size):
    cdef int failed
    with nogil:
        failed = fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size)
    return not failed
