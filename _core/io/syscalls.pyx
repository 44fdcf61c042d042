# System calls that `os` has only if Python was built against a recent C library. conda-forge's and uv's
# builds are not, though the kernel under them is recent.

from cpython.exc cimport PyErr_SetFromErrno

cdef extern from "<sys/syscall.h>" nogil:
    """
    #include <linux/memfd.h>
    #include <unistd.h>
    #ifndef SYS_pidfd_open
    #define SYS_pidfd_open 434  // The same on every architecture.
    #endif
    """
    enum: SYS_memfd_create, SYS_pidfd_open, MFD_CLOEXEC
    long syscall(long number, ...)


def memfd_create(str name):
    """Return the descriptor of a new file that lives in memory. /proc shows it under `name`."""
    cdef bytes encoded = name.encode()
    return descriptor_or_error(syscall(SYS_memfd_create, <const char*>encoded, MFD_CLOEXEC))


def pidfd_open(int pid):
    """Return a descriptor that turns readable when the process ends. It needs Linux 5.3."""
    return descriptor_or_error(syscall(SYS_pidfd_open, pid, 0))


cdef long descriptor_or_error(long result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result
