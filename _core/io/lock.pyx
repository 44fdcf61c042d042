# The lock around a process's calling state. It keeps out other threads, and also the program's code
# that Python would run on the same thread: signal handlers and finalizers. See docs/calling-side.md.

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
from _signal import getsignal

cdef extern from "Python.h":
    int PyErr_SetInterruptEx(int number) nogil
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef extern from "io/signals.hpp" namespace "aliquot::signals" nogil:
    bint signals_are_held "aliquot::signals::are_held"
    unsigned long signal_resumptions "aliquot::signals::resumptions"
    void ring_for_signals "aliquot::signals::ring_on_arrival"(int bell)
    void set_up_signals "aliquot::signals::set_up"(unsigned long main_thread, int (*tell)(int) noexcept)
    void resume_signals "aliquot::signals::resume"()
    bint on_main_thread()

cdef extern from *:
    """
    // Nothing tells when a handler is installed, so each one is looked up each time. Calling the C
    // function itself takes a third as long.
    static int divert_handled_signals(PyObject* getsignal) {
        bool direct = PyCFunction_Check(getsignal) && PyCFunction_GET_FLAGS(getsignal) == METH_O;
        PyCFunction function = direct ? PyCFunction_GET_FUNCTION(getsignal) : PyObject_CallOneArg;
        PyObject* self = direct ? PyCFunction_GET_SELF(getsignal) : getsignal;
        static PyObject* numbers[aliquot::signals::LAST + 1];
        for (int number = 1; number <= aliquot::signals::LAST; number++) {
            if (!numbers[number]) numbers[number] = PyLong_FromLong(number);
            PyObject* handler = function(self, numbers[number]);
            if (!handler) return -1;
            if (Py_TYPE(handler)->tp_call) aliquot::signals::divert(number);
            Py_DECREF(handler);
        }
        return 0;
    }
    """
    int divert_handled_signals(object getsignal) except -1

cdef object handler_of = getsignal
set_up_signals(threading.main_thread().ident, PyErr_SetInterruptEx)


cdef bint hold_signals() except -1:
    """Run the handlers that are due, and then let none run. If this is true, `resume_signals` must follow."""
    global signals_are_held
    cdef unsigned long before
    if signals_are_held or not on_main_thread():
        return False
    while True:
        PyErr_CheckSignals()
        before = signal_resumptions
        try:
            divert_handled_signals(handler_of)
            PyErr_CheckSignals()  # For one that came between the last two lines.
        except BaseException:
            resume_signals()
            raise
        if before == signal_resumptions:  # Or its handler called the runtime, which undid the diversion.
            signals_are_held = True
            return True


@cython.final
cdef class Lock:
    """Re-entrant. The GIL protects the counters, and the mutex is touched only when threads meet."""

    cdef PyThread_type_lock mutex
    cdef long owner
    cdef int depth, waiting
    cdef bint mutex_is_held, holds_signals, stopped_collector
    cdef list kept

    def __cinit__(self):
        self.mutex = PyThread_allocate_lock()
        if not self.mutex:
            raise MemoryError()

    def __dealloc__(self):
        if self.mutex:
            PyThread_free_lock(self.mutex)

    def __enter__(self):
        self.enter()

    def __exit__(self, kind, error, traceback):
        self.release()

    cpdef bint is_held(self) noexcept:
        return self.depth and self.owner == <long>PyThread_get_thread_ident()

    cpdef keep(self, value):
        if self.kept is None:
            self.kept = []
        self.kept.append(value)

    cdef int enter(self) except -1:
        cdef bint began = hold_signals()
        self.acquire()
        if began:
            self.holds_signals = True
        return 0

    cdef void acquire(self) noexcept:
        """Without holding signals: for compiled code that runs no bytecode, and so no handler."""
        if self.is_held():
            self.depth += 1
            return
        if self.depth or self.waiting:
            if not self.mutex_is_held and not self.waiting:
                self.mutex_is_held = PyThread_acquire_lock(self.mutex, NOWAIT_LOCK)  # For the owner.
            self.waiting += 1
            with nogil:
                PyThread_acquire_lock(self.mutex, WAIT_LOCK)
            self.waiting -= 1
            self.mutex_is_held = True
        self.owner = PyThread_get_thread_ident()
        self.depth = 1
        self.stopped_collector = PyGC_Disable()

    cdef list release(self):
        """Return what was kept, so that the caller chooses the moment at which its finalizers run."""
        self.depth -= 1
        if self.depth:
            return None
        if self.stopped_collector:
            PyGC_Enable()
        if self.holds_signals:
            self.holds_signals = False
            resume_signals()
        if self.mutex_is_held:
            self.mutex_is_held = False
            PyThread_release_lock(self.mutex)
        kept, self.kept = self.kept, None
        return kept

    cdef void reset_after_fork(self) noexcept:
        """The thread that had the lock, and those that waited for it, are not in this process."""
        self.mutex, self.waiting, self.mutex_is_held = PyThread_allocate_lock(), 0, False
        self.holds_signals = False
        if self.depth and not self.is_held():
            self.depth = 0
            if self.stopped_collector:
                PyGC_Enable()


@cython.no_gc
@cython.final
cdef class Finalizer:
    """Hands `chore` to `defer` when it is freed. A `__del__` could be cut short by Ctrl-C, and swallow it."""

    cdef object defer
    cdef public object chore

    def __init__(self, defer, chore):
        self.defer, self.chore = defer, chore

    def __dealloc__(self):
        if self.chore is not None:
            self.defer(self.chore)

    @classmethod
    def __class_getitem__(cls, item):
        return cls
