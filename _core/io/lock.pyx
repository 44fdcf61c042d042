# The lock around a process's calling state.

from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
    PyThread_type_lock,
)

import threading
from _signal import SIGALRM, SIGINT, SIGTERM, getsignal

cdef extern from *:
    """
    #include <signal.h>
    static struct sigaction usual_actions[32];
    static volatile sig_atomic_t signal_was_deferred[32];
    static unsigned deferred_signals;  // A bit for each.
    static void note_signal(int number) { signal_was_deferred[number] = 1; }
    static void defer_signal(int number) {
        if (deferred_signals & 1u << number) return;
        deferred_signals |= 1u << number;
        struct sigaction noting = {};
        noting.sa_handler = note_signal;
        sigaction(number, &noting, &usual_actions[number]);
    }
    static void resume_signals() {
        for (; deferred_signals; deferred_signals &= deferred_signals - 1) {
            int number = __builtin_ctz(deferred_signals);
            sigaction(number, &usual_actions[number], nullptr);
            if (signal_was_deferred[number]) { signal_was_deferred[number] = 0; raise(number); }
        }
    }
    """
    void defer_signal(int number)
    void resume_signals()

# Those whose handlers commonly raise, or call the API: Ctrl-C, pre-emption and time limits.
cdef tuple interrupting_signals = (SIGINT, SIGTERM, SIGALRM)
cdef object handler_of = getsignal


@cython.final
cdef class Lock:
    """A re-entrant lock that also holds signals back, so that no update is left half done.

    The GIL protects the counters; the real lock is touched only when threads meet.
    """

    cdef PyThread_type_lock mutex
    cdef long owner, main_thread
    cdef int depth, waiting, deferred_at
    cdef bint lock_is_held

    def __cinit__(self):
        self.mutex = PyThread_allocate_lock()
        if not self.mutex:
            raise MemoryError()
        self.main_thread = <long><unsigned long>threading.main_thread().ident

    def __dealloc__(self):
        if self.mutex:
            PyThread_free_lock(self.mutex)

    def __enter__(self):
        self.enter()

    def __exit__(self, kind, error, traceback):
        self.release()

    cdef int enter(self) except -1:
        PyErr_CheckSignals()  # A handler that calls `shutdown` must not have the lock.
        self.acquire()
        if self.owner == self.main_thread and not self.deferred_at:
            self.deferred_at = self.depth
            try:
                for number in interrupting_signals:
                    if callable(handler_of(number)):
                        defer_signal(number)
                PyErr_CheckSignals()  # One that arrived a moment ago is raised before any change.
            except BaseException:
                self.release()
                raise
        return 0

    cdef void acquire(self) noexcept:
        """Take the lock alone, for compiled code, which no signal handler can interrupt."""
        cdef long me = PyThread_get_thread_ident()
        if self.depth and self.owner == me:
            self.depth += 1
            return
        if self.depth or self.waiting:
            if not self.lock_is_held and not self.waiting:
                self.lock_is_held = PyThread_acquire_lock(self.mutex, NOWAIT_LOCK)  # For the owner.
            self.waiting += 1
            with nogil:
                PyThread_acquire_lock(self.mutex, WAIT_LOCK)
            self.waiting -= 1
            self.lock_is_held = True
        self.owner = me
        self.depth = 1

    cdef void release(self) noexcept:
        if self.deferred_at == self.depth:
            self.deferred_at = 0
            resume_signals()
        self.depth -= 1
        if not self.depth and self.lock_is_held:
            self.lock_is_held = False
            PyThread_release_lock(self.mutex)

    cdef void reset_after_fork(self) noexcept:
        """The thread that had the lock, and those that waited for it, are not in this process."""
        self.mutex, self.waiting, self.lock_is_held = PyThread_allocate_lock(), 0, False
        if not self.held_here():
            self.depth = self.deferred_at = 0
            resume_signals()

    cdef bint held_here(self) noexcept:
        return self.depth and self.owner == <long>PyThread_get_thread_ident()
