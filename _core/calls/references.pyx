# Object references, and blocking on many of them.
#
# A payload is a scalar that msgpack returns exactly, or a tuple (kind, data, ids of the
# references inside). A process has one ObjectRef per id, so Python's own count is the local count.

from cpython.long cimport PyLong_AsLongLongAndOverflow

from types import GenericAlias

cdef enum:
    SCALAR_LIMIT = 16 * 1024
    # The kinds of payload that compiled code tells apart; _wire/payloads.py lists them all.
    PICKLED_KIND = 0
    STORED_KIND = 1
    HANDED_OVER_KIND = 3
    FIRST_FAILURE_KIND = 8
    ID_BYTES = 8

PICKLED, STORED, HANDED_OVER, FIRST_FAILURE = PICKLED_KIND, STORED_KIND, HANDED_OVER_KIND, FIRST_FAILURE_KIND

# A thread that sleeps behind the reader can miss a signal, and any thread `_thread.interrupt_main`.
cdef double SIGNAL_CHECK_SECONDS = 0.25

cdef uint64_t last_survey = 0


cpdef bint is_scalar(value) noexcept:
    cdef int overflow
    kind = type(value)
    if kind is int:
        PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow
    if kind is str:
        return len(<str>value) <= SCALAR_LIMIT
    if kind is bytes:
        return len(<bytes>value) <= SCALAR_LIMIT
    return value is None or kind is float or kind is bool


cdef inline bint is_of_kind(payload, int kind) except -1:
    return type(payload) is tuple and (<tuple>payload)[0] == kind


@cython.no_gc
@cython.final
cdef class ObjectRef:
    """A value that exists, or will: pass it to `get`, await it, or give it to another call."""

    cdef readonly int64_t _id
    cdef readonly object _client
    cdef readonly object _payload
    cdef readonly bint _done, _failed
    cdef public bint _unfetched  # Another process makes the value, and nobody here has asked for it.
    cdef public object _call  # The call that will resolve it, if this process made that call.
    cdef public int64_t _task  # The id of that call, where it is not this reference's own.
    cdef public object _copying  # Done once a large value from another node has a copy on this one.
    cdef public object _contained  # Keeps the references inside the payload alive.
    cdef public object _hold  # Present once the controller knows of it.
    cdef public object _unseen  # Reports an error that nobody looked at.
    cdef Waiter waiter
    cdef list listeners  # More waiters, and callbacks.
    cdef uint64_t survey
    cdef object __weakref__

    def __init__(self, bytes id not None):
        if len(id) != ID_BYTES:
            raise ValueError(f"An ObjectRef's id has {ID_BYTES} bytes, not {len(id)}. Pass ref.binary().")
        if self._client is not None:
            raise TypeError("An ObjectRef cannot be changed.")
        from aliquot._client.naming import client_for  # The one place where a reference has no client yet.

        self._id = int.from_bytes(id, "big", signed=True)
        self._client = client_for(self)

    cpdef _resolve(self, payload):
        if self._done:
            return
        self._payload = payload
        self._done = True
        self._failed = type(payload) is tuple and (<tuple>payload)[0] >= FIRST_FAILURE_KIND
        self._call = None
        if self.waiter is not None:
            self.tell(self.waiter)
            self.waiter = None
        if self.listeners is not None:
            listeners, self.listeners = self.listeners, None
            for listener in listeners:
                if type(listener) is Waiter:
                    self.tell(listener)
                else:
                    listener(self)

    cdef tell(self, Waiter waiter):
        if self._failed and waiter.ends_on_failure:
            waiter.missing = 1
        waiter.wake()

    cpdef _listen(self, listener):
        if self.waiter is None and type(listener) is Waiter:
            self.waiter = listener
        elif self.listeners is None:
            self.listeners = [listener]
        else:
            self.listeners.append(listener)

    cpdef _unlisten(self, listener):
        if self.waiter is listener:
            self.waiter = None
        elif self.listeners is not None and listener in self.listeners:
            self.listeners.remove(listener)

    def binary(self):
        """The id as bytes. While this reference lives, `ObjectRef(ref.binary())` stands for it."""
        if self._hold is None and self._client:
            self._client.references.note_named(self)
        return self._id.to_bytes(ID_BYTES, "big", signed=True)

    def hex(self):
        """The id as hexadecimal text."""
        return self.binary().hex()

    def is_nil(self):
        """Whether this stands for no object."""
        return self._id == 0

    def task_id(self):
        """The `TaskID` of the call that makes the value."""
        from aliquot._ids import TaskID

        return TaskID(self._task or self._id)

    def job_id(self):
        """The `JobID` of the job that this process belongs to."""
        from aliquot._ids import JobID

        return JobID(self._client.identity.job)

    @classmethod
    def size(cls):
        """The length of `binary()`."""
        return ID_BYTES

    @classmethod
    def nil(cls):
        """The reference that stands for no object."""
        return cls(bytes(ID_BYTES))

    @classmethod
    def from_random(cls):
        """A reference to an object that does not exist."""
        import os

        return cls(b"\x7f" + os.urandom(ID_BYTES - 1))  # Above every id that is handed out.

    @classmethod
    def from_hex(cls, str hex_id):
        """The reference whose `hex()` this is."""
        return cls(bytes.fromhex(hex_id))

    def future(self):
        """A `concurrent.futures.Future` for the value."""
        return self._client.awaiting.future(self)

    def as_future(self):
        """An `asyncio.Future` for the value, on the current event loop."""
        return self._client.awaiting.asyncio_future(self)

    def _on_completed(self, callback):
        self._client.awaiting.on_completed(self, callback)

    def _on_ready(self, callback):
        return self._client.awaiting.on_ready(self, callback)

    def _ready(self):
        return self._client.awaiting.arrival(self)

    # From Python 3.11 on, `asyncio.wait` takes only what has these methods of a future.

    def add_done_callback(self, callback, *, context=None):
        """Have the running event loop call `callback(ref)` once the value or the error is there."""
        self._client.awaiting.add_done_callback(self, callback, context)

    def remove_done_callback(self, callback):
        """Undo `add_done_callback`, and return how many callbacks that removed."""
        return self._client.awaiting.remove_done_callback(self, callback)

    def done(self):
        """Whether this process has heard of the value or the error."""
        return self._done

    def cancel(self, msg=None):
        """Does nothing, and returns False: there is no wait to end. `aliquot.cancel` stops the call."""
        return False

    def cancelled(self):
        """Always False: a cancelled call has `TaskCancelledError` as its error."""
        return False

    def result(self):
        """The value of a reference that is done. Raises its error, or `asyncio.InvalidStateError`."""
        return self._client.awaiting.result(self)

    def exception(self):
        """The error of a reference that is done, or None. Raises `asyncio.InvalidStateError`."""
        return self._client.awaiting.exception(self)

    def __await__(self):
        return self._client.awaiting.value_of(self)

    def __reduce__(self):
        return self._client.values.export(self) if self._client else (ObjectRef, (self.binary(),))

    def __copy__(self):
        return self

    def __deepcopy__(self, memo):
        return self

    def __hash__(self):
        return self._id

    def __eq__(self, other):
        return self is other or (
            type(other) is ObjectRef
            and self._id == (<ObjectRef>other)._id
            and self._client is (<ObjectRef>other)._client
        )

    def __repr__(self):
        return f"ObjectRef({<uint64_t>self._id:016x})"

    @classmethod
    def __class_getitem__(cls, item):
        return GenericAlias(cls, item)


cpdef inline ObjectRef new_reference(client, int64_t id):
    cdef ObjectRef ref = ObjectRef.__new__(ObjectRef)
    ref._client = client
    ref._id = id
    return ref


def count_ready(list refs, client, bint distinct):
    global last_survey
    cdef Py_ssize_t ready = 0
    cdef ObjectRef ref
    last_survey += 1
    for item in refs:
        if type(item) is not ObjectRef:
            return -1
        ref = <ObjectRef>item
        if ref._client is not client or (distinct and ref.survey == last_survey):
            return -1
        ref.survey = last_survey
        ready += ref._done
    return ready


def block_on(Poller poller, list refs, Py_ssize_t needed, double timeout, bint ends_on_failure):
    cdef Waiter waiter = Waiter.__new__(Waiter)
    cdef ObjectRef ref
    cdef list unfetched = None
    waiter.missing = needed
    waiter.ends_on_failure = ends_on_failure
    try:
        poller.lock.acquire()
        try:
            for ref in refs:
                if ref._done:
                    ref.tell(waiter)
                    continue
                ref._listen(waiter)
                if ref._unfetched:
                    unfetched = unfetched or []
                    unfetched.append(ref)
        finally:
            poller.lock.release()
        if unfetched is not None:
            (<ObjectRef>unfetched[0])._client.references.fetch(unfetched)
        poller.wait(waiter, timeout, SIGNAL_CHECK_SECONDS)
        if poller.closed:  # In a forked child, nothing else would end these.
            with poller.lock:
                for ref in refs:
                    ref._resolve(ref._client.failure)
        return waiter.missing <= 0
    finally:
        for ref in refs:
            if not ref._done:
                ref._unlisten(waiter)


def listen_if_expected(Poller poller not None, ObjectRef ref not None, listener):
    poller.lock.acquire()
    try:
        if ref._done or ref._unfetched or poller.closed:
            return False
        ref._listen(listener)
        return True
    finally:
        poller.lock.release()


def split_ready(list refs, Py_ssize_t most):
    cdef list ready = [], rest = []
    cdef Py_ssize_t position = 0
    cdef ObjectRef ref
    for ref in refs:
        position += 1
        if not ref._done:
            rest.append(ref)
            continue
        ready.append(ref)
        if len(ready) == most:
            break
    if not rest:
        return ready, refs[position:]
    rest += refs[position:]
    return ready, rest


def load_all(list refs, load):
    cdef ObjectRef ref
    for ref in refs:
        if ref._failed:
            load(ref)  # Raises, perhaps before the others are done.
    return [ref._payload if type(ref._payload) is not tuple else load(ref) for ref in refs]
