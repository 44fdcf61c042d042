# Memory that a worker shares with its agent. The agent can read and change it without the
# worker's GIL, and after the worker's death.

from libc.string cimport strncpy
from posix cimport mman

cdef extern from *:
    """
    #define board_load(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)
    #define board_store(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
    #define board_swap(word, seen, value) \\
        __atomic_compare_exchange_n(word, seen, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
    """
    uint64_t board_load(uint64_t* word)
    void board_store(uint64_t* word, uint64_t value)
    bint board_swap(uint64_t* word, uint64_t* seen, uint64_t value)

cdef enum:
    JOURNAL_BYTES = 16 * 1024
    HISTORY_CALLS = 2048
    NAME_BYTES = 95
    # The claim word: the lease's low bits, whether it is closed, and how many calls were claimed.
    LEASE_SHIFT = 40
    CLOSED_SHIFT = 39

cdef uint64_t LEASE_CLOSED = (<uint64_t>1) << CLOSED_SHIFT

cdef struct CallRecord:
    int64_t id, caller, started_ns, ended_ns
    char failed
    char name[NAME_BYTES]

cdef struct BoardMemory:
    uint64_t claim, journal_size, calls_begun
    CallRecord history[HISTORY_CALLS]
    char journal[JOURNAL_BYTES]

BOARD_SIZE = sizeof(BoardMemory)


cdef inline int64_t wall_clock_ns() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    return now.tv_sec * 1_000_000_000 + now.tv_nsec


cdef inline bint is_of_lease(uint64_t word, uint64_t lease) noexcept:
    return (word ^ (lease << LEASE_SHIFT)) >> LEASE_SHIFT == 0


cdef str name_in(CallRecord* record):
    return (<bytes>record.name[:NAME_BYTES]).partition(b"\0")[0].decode(errors="ignore")


@cython.final
cdef class Board:
    cdef BoardMemory* memory
    cdef char* title
    cdef size_t title_size
    cdef bytes idle_title

    def __cinit__(self, int fd):
        cdef void* address = mman.mmap(
            NULL, sizeof(BoardMemory), mman.PROT_READ | mman.PROT_WRITE, mman.MAP_SHARED, fd, 0
        )
        if address == mman.MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.memory = <BoardMemory*>address

    def __dealloc__(self):
        if self.memory:
            mman.munmap(self.memory, sizeof(BoardMemory))

    def show_titles(self, size_t address, size_t size, bytes idle):
        self.title, self.title_size, self.idle_title = <char*>address, size, idle
        self.set_title(idle)

    cdef inline void set_title(self, bytes text) noexcept:
        if self.title_size:
            strncpy(self.title, PyBytes_AS_STRING(text), self.title_size - 1)  # It zeroes the rest.

    def open_lease(self, uint64_t lease):
        board_store(&self.memory.claim, lease << LEASE_SHIFT)

    def claim(self, uint64_t lease):
        cdef uint64_t word = board_load(&self.memory.claim)
        while is_of_lease(word, lease) and not word & LEASE_CLOSED:
            if board_swap(&self.memory.claim, &word, word + 1):
                return True
        return False

    def close_lease(self, uint64_t lease):
        cdef uint64_t word = board_load(&self.memory.claim)
        while is_of_lease(word, lease):
            if board_swap(&self.memory.claim, &word, word | LEASE_CLOSED):
                return word & (LEASE_CLOSED - 1)
        return -1

    cpdef uint64_t begin(self, int64_t call, int64_t caller, bytes name):
        cdef uint64_t slot = self.memory.calls_begun
        cdef CallRecord* record = &self.memory.history[slot % HISTORY_CALLS]
        record.id, record.caller, record.started_ns, record.ended_ns = call, caller, wall_clock_ns(), 0
        memcpy(record.name, PyBytes_AS_STRING(name), min(PyBytes_GET_SIZE(name) + 1, NAME_BYTES))
        board_store(&self.memory.calls_begun, slot + 1)
        self.set_title(name or self.idle_title)
        return slot

    cpdef int64_t end(self, uint64_t slot, bint failed):
        self.set_title(self.idle_title)
        if self.memory.calls_begun - slot > HISTORY_CALLS:
            return 0
        cdef CallRecord* record = &self.memory.history[slot % HISTORY_CALLS]
        record.failed, record.ended_ns = failed, wall_clock_ns()
        return max(record.ended_ns - record.started_ns, 0) // 1000

    def latest_name(self):
        cdef uint64_t begun = board_load(&self.memory.calls_begun)
        return name_in(&self.memory.history[(begun - 1) % HISTORY_CALLS]) if begun else ""

    def history(self):
        cdef uint64_t slot, begun = board_load(&self.memory.calls_begun)
        cdef CallRecord* record
        calls = []
        for slot in range(begun - min(begun, <uint64_t>HISTORY_CALLS), begun):
            record = &self.memory.history[slot % HISTORY_CALLS]
            ended = record.ended_ns != 0
            calls.append(
                (record.id, record.caller, name_in(record), record.started_ns / 1e9,
                 record.ended_ns / 1e9 if ended else None, ended and record.failed != 0)
            )
        return calls

    cpdef reply(self, Channel channel, frame, bint more_follow):
        cdef bytes body = encode_message(frame)
        channel.write(body, not (more_follow and channel.in_burst() and self.journal(channel, body)))

    cdef bint journal(self, Channel channel, bytes body) noexcept:
        if not channel.pacer:
            return False
        channel.pacer.lock()
        cdef uint64_t size = 0 if channel.pacer.all_sent() else self.memory.journal_size
        channel.pacer.unlock()
        cdef uint32_t length = PyBytes_GET_SIZE(body)
        if size + 4 + length > JOURNAL_BYTES:
            return False
        board_store(&self.memory.journal_size, size)
        memcpy(self.memory.journal + size, &length, 4)
        memcpy(self.memory.journal + size + 4, PyBytes_AS_STRING(body), length)
        board_store(&self.memory.journal_size, size + 4 + length)
        return True

    def last_replies(self):
        return self.memory.journal[:min(self.memory.journal_size, <uint64_t>JOURNAL_BYTES)]
