# Framed msgpack over a socket: four bytes of length, little-endian, then one message.

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc cimport errno as c_errno
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy
from libcpp.deque cimport deque as cpp_deque
from libcpp.string cimport string
from posix cimport unistd
from posix.time cimport CLOCK_MONOTONIC, CLOCK_REALTIME, clock_gettime, timespec

from collections import deque

import msgpack

cdef extern from "io/outbox.hpp" namespace "aliquot" nogil:
    const int NO_DESCRIPTOR
    ssize_t receive_some "aliquot::receive"(int fd, char* into, size_t size, int* descriptor)

    cppclass Outbox:
        int fd
        string bytes
        cpp_deque[int] descriptors
        size_t unsent()
        bint append(const char* body, uint32_t length)
        bint flush()
        void discard()

    cppclass Pacer:
        Pacer(int outer, int inner, int bell) except +
        void lock "mutex.lock"()
        void unlock "mutex.unlock"()
        void stop()
        bint all_sent()
        void watch(Outbox*)
        void forget(Outbox*)
        void flush_all()
        void enter_foreground()
        void leave_foreground(bint others_wait)

cdef enum:
    FRAME_LIMIT = 256 * 1024 * 1024
    READ_SIZE = 256 * 1024
    # A message this soon after a write is part of a burst, and waits to share the next write.
    BURST_NS = 100_000

MAX_FRAME = FRAME_LIMIT

cdef char[READ_SIZE] read_space  # Shared: the GIL is held from each read until it is copied out.
cdef object unpackb = msgpack.unpackb
cdef list idle_packers = []


class FrameError(ValueError):
    """The peer sent something that is not a frame."""


cdef inline int64_t monotonic_ns() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1_000_000_000 + now.tv_nsec


cpdef bytes encode_message(message):
    # Packing can run a finaliser, which may send, so a packer in use is never shared.
    pack = idle_packers.pop() if idle_packers else msgpack.Packer(unicode_errors="surrogatepass").pack
    cdef bytes body = pack(message)
    if PyBytes_GET_SIZE(body) > FRAME_LIMIT:
        raise FrameError(f"A message of {len(body):,} bytes is over the limit of {MAX_FRAME:,}.")
    if PyBytes_GET_SIZE(body) < READ_SIZE:
        idle_packers.append(pack)
    return body


cpdef decode_message(bytes body):
    try:
        return unpackb(body, use_list=False, strict_map_key=False, unicode_errors="surrogatepass")
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise FrameError(f"A frame is not valid msgpack: {error!r}") from None


cdef class FrameDecoder:
    """Turns a stream of bytes, cut anywhere, back into messages."""

    cdef string partial

    def feed(self, bytes data):
        cdef list bodies = []
        self.split(PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data), bodies)
        return [decode_message(body) for body in bodies]

    cdef int split(self, const char* data, size_t size, list bodies) except -1:
        cdef bint continued = not self.partial.empty()
        cdef size_t used = 0
        cdef uint32_t length
        if continued:
            self.partial.append(data, size)
            data, size = self.partial.data(), self.partial.size()
        while size - used >= 4:
            memcpy(&length, data + used, 4)
            if length > FRAME_LIMIT:
                raise FrameError(f"A frame of {length:,} bytes is over the limit of {MAX_FRAME:,}.")
            if size - used - 4 < length:
                break
            bodies.append(PyBytes_FromStringAndSize(data + used + 4, length))
            used += 4 + length
        cdef string rest
        if used or not continued:
            rest.assign(data + used, size - used)
            self.partial.swap(rest)
        return 0


cdef class Channel:
    """One end of a connection. It never blocks, and owns its descriptor."""

    cdef Outbox outbox
    cdef Pacer* pacer  # Set while a poller has this channel.
    cdef FrameDecoder decoder
    cdef int64_t written_at
    cdef object arrived_descriptors
    cdef list corked  # For each cork, the frames that wait behind it.
    cdef readonly bint ended
    cdef readonly str fault
    cdef object on_messages, on_end

    def __init__(self, int fd=-1):
        self.outbox.fd = fd
        self.decoder = FrameDecoder()
        self.arrived_descriptors = deque()
        self.fault = ""

    @property
    def fd(self):
        return self.outbox.fd

    @property
    def unsent(self):
        return self.outbox.unsent()

    def send(self, message):
        self.write(encode_message(message), True)

    def post(self, message, int descriptor=-1):
        cdef bytes body = encode_message(message)
        if descriptor >= 0 and self.ended:
            unistd.close(descriptor)
        elif descriptor >= 0:
            self.hold_outbox()
            self.outbox.descriptors.push_back(descriptor)
            self.free_outbox()
        self.write(body, False)

    def flush(self):
        self.hold_outbox()
        cdef bint sent = self.outbox.flush()
        self.free_outbox()
        return sent

    def cork(self):
        self.corked = [*(self.corked or ()), []]

    def uncork(self):
        cdef list later = self.corked[1:] or None
        bodies, self.corked = self.corked[0], None
        try:
            for body in bodies:
                self.write(body, body is bodies[-1])
        finally:
            self.corked = later

    def take_unsent(self):
        """For a channel with no socket, whose owner carries the bytes."""
        cdef bytes unsent = self.outbox.bytes
        self.outbox.discard()
        return unsent

    cdef inline void hold_outbox(self) noexcept:
        if self.pacer:
            self.pacer.lock()

    cdef inline void free_outbox(self) noexcept:
        if self.pacer:
            self.pacer.unlock()

    cdef inline bint in_burst(self) noexcept:
        return monotonic_ns() - self.written_at < BURST_NS

    cdef int write(self, bytes body, bint now) except -1:
        if self.ended:
            return 0
        if self.corked is not None:
            self.corked[-1].append(body)
            return 0
        self.hold_outbox()
        if not self.outbox.append(PyBytes_AS_STRING(body), PyBytes_GET_SIZE(body)):
            self.free_outbox()
            raise MemoryError(f"There is no memory for a message behind {self.outbox.unsent():,} unsent bytes.")
        cdef bint sent = now and self.outbox.flush()
        if self.pacer and sent:
            self.pacer.forget(&self.outbox)
        elif self.pacer and self.outbox.fd >= 0:
            self.pacer.watch(&self.outbox)
        self.free_outbox()
        if now:
            self.written_at = monotonic_ns()
        return 0

    cpdef list receive(self):
        cdef list bodies = [], messages = []
        try:
            self.read_into(bodies)
        except FrameError as error:
            self.break_off(str(error))
        try:
            for body in bodies:
                messages.append(decode_message(body))
        except FrameError as error:
            self.break_off(str(error))
        return messages

    cdef int read_into(self, list bodies) except -1:
        cdef int descriptor
        if self.ended:
            return 0
        cdef ssize_t count = receive_some(self.outbox.fd, read_space, READ_SIZE, &descriptor)
        if count > 0:
            self.decoder.split(read_space, count, bodies)
            if descriptor != NO_DESCRIPTOR:
                self.arrived_descriptors.append(descriptor)
        elif count == 0 or c_errno.errno not in (c_errno.EAGAIN, c_errno.EINTR):
            self.ended = True
        return 0

    def take_descriptor(self):
        return self.arrived_descriptors.popleft() if self.arrived_descriptors else -1

    def break_off(self, str fault):
        self.ended = True
        self.fault = fault

    def close(self):
        self.ended = True
        self.hold_outbox()
        if self.pacer:
            self.pacer.forget(&self.outbox)
        self.outbox.discard()
        if self.outbox.fd >= 0:
            unistd.close(self.outbox.fd)
        self.outbox.fd = -1
        self.free_outbox()
        self.pacer = NULL
        self.on_messages = self.on_end = None
        while self.arrived_descriptors:
            unistd.close(self.arrived_descriptors.pop())
