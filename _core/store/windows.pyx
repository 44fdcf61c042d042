# Reading the arena without a new mapping for each object, whose pages would all have to fault in again.
#
# One private mapping covers the file. Its pages follow the file's until they are written to, and what a
# reader writes is thrown away when its window closes.

from libcpp.unordered_set cimport unordered_set
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open as open_file
from posix.mman cimport MADV_DONTNEED

cdef enum:
    PAGES_AT_ONCE = 2048
    # Bits of an entry in /proc/self/pagemap.
    PAGE_OF_FILE = 61
    PAGE_SWAPPED = 62
    PAGE_PRESENT = 63

cdef size_t page_size = unistd.sysconf(unistd._SC_PAGESIZE)


@cython.no_gc
@cython.final
cdef class Windows:
    cdef Region whole
    cdef int pagemap
    cdef unsigned long forks
    cdef bint is_spoiled
    cdef unordered_set[char*] starts

    def __cinit__(self, Region whole not None):
        self.whole, self.forks = whole, forks_so_far
        self.pagemap = open_file("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)

    def __dealloc__(self):
        if self.pagemap >= 0 and self.forks == forks_so_far:
            unistd.close(self.pagemap)

    def close(self):
        if self.pagemap >= 0:
            unistd.close(self.pagemap)
        self.pagemap = -1

    cpdef Region open(self, Py_ssize_t offset, Py_ssize_t size, on_release):
        cdef Region window = Region.__new__(Region)
        if self.is_spoiled or size > self.whole.size - offset:
            return None
        if not self.starts.insert(self.whole.start + offset).second:
            return None
        window.start, window.size, window.on_release = self.whole.start + offset, size, on_release
        window.windows = self
        return window

    cdef void shut(self, char* start, size_t size, bint is_unread) noexcept:
        if not is_unread and self.may_be_written(start, size) and madvise(start, size, MADV_DONTNEED):
            self.is_spoiled = True  # The program has locked those pages.
        self.starts.erase(start)

    cdef bint may_be_written(self, char* start, size_t size) noexcept:
        cdef uint64_t[PAGES_AT_ONCE] entries
        cdef uint64_t entry, page = <uintptr_t>start // page_size, end = (<uintptr_t>start + size - 1) // page_size + 1
        cdef ssize_t count, i
        while page < end:
            count = min(end - page, <uint64_t>PAGES_AT_ONCE)
            if self.forks != forks_so_far or unistd.pread(self.pagemap, entries, 8 * count, 8 * page) != 8 * count:
                return True
            for i in range(count):
                entry = entries[i]
                if ((entry >> PAGE_PRESENT) | (entry >> PAGE_SWAPPED)) & ~(entry >> PAGE_OF_FILE) & 1:
                    return True
            page += count
        return False
