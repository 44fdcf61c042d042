# All of a process's channels, read by whichever thread is waiting for them.
#
# A thread that blocks becomes the reader, so a lone call crosses no other thread. Threads that
# block meanwhile sleep until their own answer is in. When no thread has read for a millisecond or
# two, the pacer hands the job to the background thread.

from cpython.exc cimport PyErr_SetFromErrno
from libc.math cimport ceil as c_ceil

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<sys/epoll.h>" nogil:
    enum: EPOLLIN, EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL
    struct epoll_event:
        uint32_t events
        int fd "data.fd"
    int epoll_create1(int flags)
    int epoll_ctl(int epoll, int operation, int fd, epoll_event* event)
    int epoll_wait(int epoll, epoll_event* events, int count, int milliseconds)

cdef extern from "<sys/eventfd.h>" nogil:
    enum: EFD_CLOEXEC, EFD_NONBLOCK
    ctypedef uint64_t eventfd_t
    int eventfd(unsigned start, int flags)
    int eventfd_read(int fd, eventfd_t* value)
    int eventfd_write(int fd, eventfd_t value)

cdef enum:
    EVENTS_AT_ONCE = 64
    LONGEST_SLEEP_MS = 3_600_000
    # Waking a sleeping core costs more than a short call. So a reader whose last wait was short keeps
    # looking before it sleeps: for twice as long as it has just worked, within these bounds.
    SHORTEST_SPIN_NS = 50_000
    LONGEST_SPIN_NS = 500_000


cdef int checked_syscall(int result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


cdef int watch_readable(int epoll, int fd) except -1:
    cdef epoll_event event
    event.events = EPOLLIN
    event.fd = fd
    return checked_syscall(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event))


cdef int whole_milliseconds(double seconds) noexcept:
    return <int>min(c_ceil(max(seconds, 0) * 1000), LONGEST_SLEEP_MS)


@cython.final
cdef class Waiter:
    """What one blocked thread waits for: `missing` more wake-ups."""

    cdef public Py_ssize_t missing
    cdef bint ends_on_failure
    cdef Poller reading  # Set while its thread sleeps on the sockets.
    cdef object gate  # Set while its thread sleeps behind another reader.

    cpdef wake(self):
        self.missing -= 1
        if self.missing > 0:
            return
        if self.reading is not None:
            eventfd_write(self.reading.reader_bell, 1)
            self.reading = None
        elif self.gate is not None:
            gate, self.gate = self.gate, None
            gate.release()


@cython.final
cdef class Poller:
    cdef readonly Lock lock
    cdef readonly int fd
    cdef int outer, reader_bell, background_bell, pacer_bell
    cdef Pacer* pacer
    cdef dict channels
    cdef bint has_reader
    cdef int64_t woke_at, last_wait
    cdef set sleepers
    cdef readonly bint closed
    cdef object chores
    cdef readonly bint has_chores
    cdef long background_thread
    cdef public object run_timers

    def __init__(self):
        self.lock = Lock()
        self.channels = {}
        self.sleepers = set()
        self.chores = deque()
        self.last_wait = 2 * LONGEST_SPIN_NS
        self.fd = self.outer = self.reader_bell = self.background_bell = self.pacer_bell = -1
        self.fd = checked_syscall(epoll_create1(EPOLL_CLOEXEC))
        self.outer = checked_syscall(epoll_create1(EPOLL_CLOEXEC))
        self.reader_bell = checked_syscall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))
        self.background_bell = checked_syscall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))
        self.pacer_bell = checked_syscall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))
        watch_readable(self.fd, self.reader_bell)
        watch_readable(self.outer, self.background_bell)
        watch_readable(self.outer, self.fd)
        self.pacer = new Pacer(self.outer, self.fd, self.pacer_bell)

    def __dealloc__(self):
        if self.pacer and not self.closed:
            return  # The pacer's thread still owns these.
        del self.pacer
        for fd in (self.fd, self.outer, self.reader_bell, self.background_bell, self.pacer_bell):
            if fd > 0:
                unistd.close(fd)

    def add(self, Channel channel, int fd, on_messages, on_end):
        watch_readable(self.fd, fd)
        self.channels[fd] = channel
        channel.on_messages, channel.on_end = on_messages, on_end
        channel.outbox.fd = fd
        channel.pacer = self.pacer
        self.pacer.lock()
        if not channel.outbox.flush():
            self.pacer.watch(&channel.outbox)
        self.pacer.unlock()

    cpdef remove(self, Channel channel):
        if self.channels.pop(channel.outbox.fd, None) is not None:
            epoll_ctl(self.fd, EPOLL_CTL_DEL, channel.outbox.fd, NULL)
        channel.close()

    def flush(self):
        if self.closed:
            return True
        self.pacer.lock()
        self.pacer.flush_all()
        cdef bint sent = self.pacer.all_sent()
        self.pacer.unlock()
        return sent

    def close(self):
        if self.closed:
            return
        self.closed = True
        self.run_timers = None
        for channel in list(self.channels.values()):
            self.remove(channel)
        self.pacer.stop()
        for waiter in list(self.sleepers):
            (<Waiter>waiter).missing = 1
            (<Waiter>waiter).wake()
        eventfd_write(self.reader_bell, 1)
        self.wake_background()

    def abandon(self):
        """In a forked child: let go of the sockets without touching what the parent shares."""
        self.closed = True
        self.pacer = NULL  # Its thread is not here to be stopped.
        self.lock.reset_after_fork()
        for channel in self.channels.values():
            (<Channel>channel).pacer = NULL
            channel.close()
        self.channels.clear()

    cpdef bint wait(self, Waiter waiter, double timeout=-1, double longest_sleep=LONGEST_SLEEP_MS) except -1:
        cdef int64_t deadline = monotonic_ns() + <int64_t>(min(timeout, 1e9) * 1e9)
        cdef double left = timeout if timeout >= 0 else LONGEST_SLEEP_MS
        cdef bint in_background = self.background_thread == <long>PyThread_get_thread_ident()
        if in_background:  # A finalizer waits there, perhaps for something that takes a timer.
            longest_sleep = 0.001
        while waiter.missing > 0 and not self.closed:
            if self.lock.is_held():
                raise RuntimeError("aliquot was asked to wait from inside its own code. This is a bug in it.")
            if self.has_reader:
                self.sleep_behind_reader(waiter, min(left, longest_sleep))
            else:
                self.read_once(waiter, min(left, longest_sleep))
            PyErr_CheckSignals()
            if in_background and not self.closed:
                self.run_timers()
            if timeout >= 0:
                left = (deadline - monotonic_ns()) / 1e9
                if left <= 0:
                    break
        return waiter.missing <= 0

    def poll(self):
        self.read_once(None, 0)

    def spin(self, double seconds):
        cdef epoll_event event
        cdef int64_t deadline = monotonic_ns() + <int64_t>(seconds * 1e9)
        cdef int count = 0
        with nogil:
            while True:
                sched_yield()  # The peer may be waiting for this very core.
                count = epoll_wait(self.fd, &event, 1, 0)
                if count or monotonic_ns() >= deadline:
                    break
        return count > 0

    cdef sleep_behind_reader(self, Waiter waiter, double seconds):
        gate = threading.Lock()
        gate.acquire()
        if waiter.missing <= 0 or not self.has_reader:
            return
        waiter.gate = gate
        self.sleepers.add(waiter)
        try:
            gate.acquire(True, min(seconds, LONGEST_SLEEP_MS))
        finally:
            waiter.gate = None
            self.sleepers.discard(waiter)

    cdef read_once(self, Waiter waiter, double seconds):
        """None of the program's code runs while this thread is the reader: it might wait, or fork."""
        cdef bint holds_signals = hold_signals()
        try:  # A handler may have run just now, and changed anything.
            if not self.closed and (waiter is None or (waiter.missing > 0 and not self.has_reader)):
                kept = self.read(waiter, whole_milliseconds(seconds), holds_signals)
        finally:
            if holds_signals:
                resume_signals()

    cdef list read(self, Waiter waiter, int milliseconds, bint wakes_for_signals):
        cdef epoll_event[EVENTS_AT_ONCE] events
        cdef int count
        cdef bint leads = not self.has_reader
        self.has_reader = True
        self.pacer.enter_foreground()
        try:
            if milliseconds:
                waiter.reading = self
                if wakes_for_signals:
                    ring_for_signals(self.reader_bell)
                with nogil:
                    count = self.await_events(events, milliseconds)
                if wakes_for_signals:
                    ring_for_signals(-1)
                waiter.reading = None
            else:
                count = epoll_wait(self.fd, events, EVENTS_AT_ONCE, 0)
            return self.dispatch(events, count, leads) if count > 0 else None
        finally:
            if leads:
                self.has_reader = False
            self.pacer.leave_foreground(leads and len(self.sleepers) > 0)

    cdef int await_events(self, epoll_event* events, int milliseconds) noexcept nogil:
        cdef int64_t began = monotonic_ns()
        cdef int64_t spin = min(max(2 * (began - self.woke_at), <int64_t>SHORTEST_SPIN_NS), <int64_t>LONGEST_SPIN_NS)
        cdef int count = 0
        while self.last_wait < 2 * spin and monotonic_ns() - began < spin:
            count = epoll_wait(self.fd, events, EVENTS_AT_ONCE, 0)
            if count:
                break
            sched_yield()  # The peer may be waiting for this very core.
        if not count:
            count = epoll_wait(self.fd, events, EVENTS_AT_ONCE, milliseconds)
        self.woke_at = monotonic_ns()
        self.last_wait = self.woke_at - began
        return count

    cdef list dispatch(self, epoll_event* events, int count, bint answers_bell):
        cdef Channel channel
        cdef eventfd_t rings
        self.lock.enter()
        try:
            for i in range(count):
                if events[i].fd == self.reader_bell:
                    if answers_bell and not self.closed:  # Otherwise it rings for the reader.
                        eventfd_read(self.reader_bell, &rings)
                elif (channel := self.channels.get(events[i].fd)) is not None:
                    self.deliver(channel)
        finally:
            kept = self.lock.release()
        return kept

    cdef deliver(self, Channel channel):
        try:
            if messages := channel.receive():
                channel.on_messages(messages)
        except Exception as error:  # A message of the wrong form costs its connection, no more.
            channel.break_off(type(error).__name__)
            if not isinstance(error, MemoryError):
                import traceback
                channel.break_off("".join(traceback.format_exception(error)))
        if channel.ended and channel.on_end is not None:
            on_end = channel.on_end
            self.remove(channel)
            on_end()

    def wait_in_background(self, double timeout):
        cdef epoll_event[EVENTS_AT_ONCE] events
        cdef int count, milliseconds = whole_milliseconds(timeout) if timeout >= 0 else -1
        cdef eventfd_t rings
        self.background_thread = PyThread_get_thread_ident()
        with nogil:
            epoll_wait(self.outer, events, 2, milliseconds)
            eventfd_read(self.background_bell, &rings)
        if self.has_reader or self.closed:
            return
        count = epoll_wait(self.fd, events, EVENTS_AT_ONCE, 0)
        if count > 0:
            if events[0].fd == self.reader_bell or count > 1:
                eventfd_read(self.reader_bell, &rings)  # Left over: there is no reader to hear it.
            self.dispatch(events, count, False)

    cpdef wake_background(self):
        eventfd_write(self.background_bell, 1)

    def defer(self, chore):
        if self.closed:
            return
        self.chores.append(chore)
        if not self.has_chores:
            self.has_chores = True
            self.wake_background()

    def run_chores(self):
        while self.chores:
            self.chores.popleft()()
        self.has_chores = False
