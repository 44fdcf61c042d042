# The worker's side of a call: from the socket to the queue, and from a scalar result to the socket.

@cython.final
cdef class Target:
    """A function or a method, with the options that one caller gave it."""

    cdef readonly object spec
    cdef readonly bint streams, is_special
    cdef public object function, retry_on  # Loaded by its first call.
    cdef bytes label
    cdef bint returns_one

    def __init__(self, spec):
        self.spec = spec
        self.label = spec.name.encode(errors="replace") if spec.recorded else b""
        self.returns_one, self.streams = spec.num_returns == 1, spec.num_returns < 0
        self.is_special = bool(spec.max_calls or spec.captures_children)
        self.retry_on = ()


@cython.final
cdef class Received:
    """A call, from its arrival to its reply."""

    cdef readonly Inbox caller
    cdef readonly Target target
    cdef readonly tuple frame
    cdef readonly object id
    cdef readonly int64_t lease
    cdef readonly bint begun
    cdef public bint returned, cancelled, hands_over
    cdef public int64_t consumed
    cdef public object interrupt, resume
    cdef uint64_t slot

    def begin(self, Board board):
        self.begun = True
        self.slot = board.begin(self.id, self.caller.client, self.target.label)
        return self.frame[3] if self.target.function is not None and not self.frame[5] else None

    cpdef int64_t end(self, Board board, bint failed) except -2:
        cdef int64_t microseconds = board.end(self.slot, failed)
        return -1 if self.caller.unanswered.pop(self.id, None) is None else microseconds

    def answer_if_scalar(self, Board board, value, bint more_follow):
        if not self.target.returns_one or not is_scalar(value):
            return False
        cdef int64_t microseconds = self.end(board, False)
        if microseconds >= 0:
            board.reply(self.caller.channel, (RESULT_FRAME, self.id, value, microseconds), more_follow)
        return True


cdef class Inbox:
    """A worker's connection from one caller."""

    cdef readonly Channel channel
    cdef readonly int64_t client
    cdef readonly dict targets, unanswered
    cdef public int64_t lease
    cdef public bint is_local
    cdef object accept

    def __init__(self, int64_t client, accept):
        self.client, self.accept = client, accept
        self.channel = Channel()
        self.targets, self.unanswered = {}, {}

    def partial_bytes(self):
        return self.channel.decoder.partial.size()

    def on_frames(self, list frames):
        cdef list arrived = []
        cdef tuple frame
        cdef Received call
        for frame in frames:
            if frame[0] != CALL_FRAME or len(frame) != 6:
                self.on_other_frame(*frame)
                continue
            call = Received.__new__(Received)
            call.caller, call.frame, call.id = self, frame, frame[1]
            call.target, call.lease = self.targets[frame[2]], self.lease
            self.unanswered[call.id] = call
            arrived.append(call)
        if arrived:
            self.accept(arrived)
