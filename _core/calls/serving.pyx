# The worker's side of a call: from the socket to the queue, and from a plain result to the socket.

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
        if self.target.function is None:
            return None
        if self.frame[4] is None and not self.frame[5]:
            return self.frame[3]
        try:
            return self.plain_arguments()
        except Exception:  # It is met again where it can be reported.
            return None

    cdef plain_arguments(self):
        arguments, packed, inputs = self.frame[3:]
        cdef DirectStore store = self.caller.store
        if arguments is None:
            if (data := plain_data(store, packed)) is None:
                return None
            arguments, keywords = unpack(data)
            if keywords:
                return None
        if inputs:
            arguments = list(arguments)
            for place, payload in inputs:
                if type(place) is not int:
                    return None
                if type(payload) is not tuple:
                    arguments[place] = payload
                elif (data := plain_data(store, payload)) is None:
                    return None
                else:
                    arguments[place] = unpack(data)
        return arguments

    cpdef int64_t end(self, Board board, bint failed) except -2:
        cdef int64_t microseconds = board.end(self.slot, failed)
        return -1 if self.caller.unanswered.pop(self.id, None) is None else microseconds

    def answer_if_plain(self, Board board, value, bint more_follow):
        if not self.target.returns_one:
            return False
        payload = value
        if not is_scalar(value):
            if type(data := pack_plain(value)) is bytes:
                payload = PICKLED_KIND, data, ()
            elif (payload := self.hand_over(data)) is None:
                return False
            else:
                more_follow = False  # The journal could repeat it, and a blob is taken over once.
        cdef int64_t microseconds = self.end(board, False)
        if microseconds >= 0:
            board.reply(self.caller.channel, (RESULT_FRAME, self.id, payload, microseconds), more_follow)
        return True

    cdef tuple hand_over(self, Pickled pickled):
        cdef Inbox caller = self.caller
        if caller.store is None or not caller.is_local:
            return None
        cdef LocalBlob blob = caller.store.write_unless_drafted(pickled)
        if blob is None or self.id not in caller.unanswered or not blob.hand_over(caller.client):
            return None
        return caller.store.payload_for(HANDED_OVER_KIND, blob)


cdef class Inbox:
    """A worker's connection from one caller."""

    cdef readonly Channel channel
    cdef readonly int64_t client
    cdef readonly dict targets, unanswered
    cdef public int64_t lease
    cdef public bint is_local
    cdef public DirectStore store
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
