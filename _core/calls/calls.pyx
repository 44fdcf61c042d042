# The caller's side of a call: from `.remote()` to a worker's socket, and from its reply to the
# reference. Whatever is not the common case goes to the Python subclasses of Lane.

cdef enum:
    # The frames between a caller and a worker that this file handles; _wire/calls.py lists them all.
    CALL_FRAME = 0
    RESULT_FRAME = 1
    DEFINE_FRAME = 2
    FORGET_FRAME = 3
    ITEM_FRAME = 8
    RESULTS_FRAME = 9

    TEMPLATES_PER_LINK = 1024
    SCALAR_ARGUMENTS_LIMIT = 32
    BLOCK_BITS = 24
    # A lease is sent about this much work ahead, which covers the caller's time to send more.
    PIPELINE_MICROSECONDS = 2000

CALL, RESULT, DEFINE, FORGET = CALL_FRAME, RESULT_FRAME, DEFINE_FRAME, FORGET_FRAME
ITEM, RESULTS = ITEM_FRAME, RESULTS_FRAME
ID_BLOCK_BITS = BLOCK_BITS


@cython.final
cdef class Ids:
    """Hands out ids from blocks that the controller gives to this process alone.

    The next block is asked for when half of this one is left. The last quarter is for code that cannot wait.
    """

    cdef int64_t next, end, reserve
    cdef object ask_for_block
    cdef public object wait_for_block

    def __init__(self, int64_t block, ask_for_block):
        self.ask_for_block = ask_for_block
        self.supply(block)

    cpdef supply(self, int64_t block):
        self.next = block << BLOCK_BITS
        self.end = (block + 1) << BLOCK_BITS
        self.reserve = 1 << (BLOCK_BITS - 1)

    cpdef int64_t take(self, int64_t count=1) except -1:
        if self.end - self.next - count < self.reserve:
            self.run_low(count)
        self.next += count
        return self.next - count

    cdef run_low(self, int64_t count):
        if self.reserve == 1 << (BLOCK_BITS - 1):
            self.reserve //= 2
            self.ask_for_block()
        if self.end - self.next - count < self.reserve and self.wait_for_block is not None:
            self.wait_for_block()
        if self.end - self.next < count:
            raise OverflowError(f"This process needs {count:,} ids at once, and has {self.end - self.next:,}.")


def put_if_tiny(client, Ids ids not None, Py_ssize_t most_bytes, value):
    if not is_scalar(value) or (isinstance(value, (str, bytes)) and len(value) > most_bytes):
        return None
    cdef ObjectRef ref = new_reference(client, ids.take())
    ref._resolve(value)
    return ref


@cython.final
cdef class Template:
    """What calls to one function or method with one set of options have in common."""

    cdef readonly int64_t number
    cdef readonly object spec
    cdef readonly int64_t retries

    def __init__(self, int64_t number, spec, int64_t retries):
        self.number, self.spec, self.retries = number, spec, retries


@cython.no_gc
@cython.final
cdef class Call:
    cdef readonly object id
    cdef readonly Template template
    cdef public Lane lane
    cdef public Link link
    cdef public object arguments  # A tuple of scalars, or None when `packed` has them.
    cdef public object packed
    cdef public object inputs  # (position or keyword, payload) for each reference argument.
    cdef public object returns  # One reference, a list of them, or a stream.
    cdef public object pins
    cdef public object parent
    cdef public int64_t retries
    cdef public int unresolved
    cdef public bint cancelled, forced
    cdef readonly int64_t lease, turn

    def __init__(self, id, Template template, Lane lane):
        self.id, self.template, self.lane = id, template, lane
        self.retries = template.retries


cdef class Link:
    """A caller's connection to one worker."""

    cdef readonly Channel channel
    cdef readonly dict in_flight
    cdef public Lane lane
    cdef public int64_t lease, turns
    cdef bint offered  # It is in its lane's `open_links`.
    cdef set defined
    cdef object local_blobs
    cdef ClientSlots slots
    cdef bint is_remote

    def __init__(self):
        self.channel = Channel()
        self.in_flight = {}
        self.defined = set()

    def lead_to(self, str node, local_blobs):
        self.local_blobs = local_blobs
        self.slots = None if local_blobs is None else local_blobs.slots
        self.is_remote = local_blobs is not None and node != local_blobs.node

    cdef send(self, Call call):
        cdef Template template = call.template
        if self.is_remote and (stored := stored_payloads(call)):
            self.local_blobs.before_sending(stored, self.channel)
        if template.number not in self.defined:
            self.define(template)
        cdef bytes body = encode_message(
            (CALL_FRAME, call.id, template.number, call.arguments, call.packed, call.inputs)
        )
        self.in_flight[call.id] = call
        try:
            self.channel.write(body, len(self.in_flight) == 1 or not self.channel.in_burst())
        except MemoryError:
            del self.in_flight[call.id]
            raise
        call.link, call.lease, call.turn = self, self.lease, self.turns
        self.turns += 1

    cdef define(self, Template template):
        if len(self.defined) >= TEMPLATES_PER_LINK:
            self.forget(0)
        self.channel.write(encode_message((DEFINE_FRAME, template.number, template.spec)), False)
        self.defined.add(template.number)

    cpdef forget(self, int64_t function):
        self.defined.clear()
        self.channel.post((FORGET_FRAME, function))

    def on_frames(self, list frames):
        cdef tuple frame
        cdef Call call
        for frame in frames:
            if frame[0] == RESULT_FRAME and (call := self.in_flight.get(frame[1])) is not None:
                call.lane.note_duration(frame[3])
                if type(call.returns) is ObjectRef and self.finish_if_plain(call, frame[2]):
                    continue
            self.on_other_frame(self.take_over_blobs(frame))
        if self.lane is not None:
            self.lane.refill(self)

    cdef bint finish_if_plain(self, Call call, payload) except -1:
        """If the result holds no reference, and at most a blob that was handed over in the table."""
        cdef ObjectRef ref = call.returns
        if type(payload) is tuple and payload[2]:
            kind, data, inside = payload
            if kind != HANDED_OVER_KIND or len(inside) > 1 or self.slots is None:
                return False
            if self.slots.slot_holding(data[0]) == NO_SLOT:
                return False
            ref._contained = [self.slots.take_over(data[0], data[2])]
            payload = STORED_KIND, data, inside
        del self.in_flight[call.id]
        call.lane.lock.keep(call)
        ref._resolve(payload)
        return True

    cdef tuple take_over_blobs(self, tuple frame):
        if frame[0] == RESULT_FRAME:
            return (RESULT_FRAME, frame[1], self.take_over(frame[2]), *frame[3:])
        if frame[0] == ITEM_FRAME and type(frame[3]) is tuple:
            return (*frame[:3], self.take_over(frame[3]), *frame[4:])
        if frame[0] == RESULTS_FRAME:
            return (RESULTS_FRAME, frame[1], [self.take_over(payload) for payload in frame[2]], *frame[3:])
        return frame

    cdef take_over(self, payload):
        return self.local_blobs.take_over(payload) if is_of_kind(payload, HANDED_OVER_KIND) else payload


cdef list stored_payloads(Call call):
    cdef list stored = [payload for _, payload in call.inputs or () if is_of_kind(payload, STORED_KIND)]
    if is_of_kind(call.packed, STORED_KIND):
        stored.append(call.packed)
    return stored


cdef class Lane:
    """Calls that go the same way, to one actor or to leases of one shape, and the links for them."""

    cdef readonly Lock lock
    cdef readonly object queue
    cdef readonly object open_links  # Links that can take a call, idle ones first.
    cdef public Py_ssize_t window, widest_window
    cdef public int64_t turn_limit  # Calls that one lease may carry; 0 for any number.
    cdef public Py_ssize_t patience  # Calls that may still wait before `on_backlog` hears of it.
    cdef public Py_ssize_t cancelled_in_queue
    cdef public bint has_backlog, direct
    cdef readonly double microseconds_per_call
    cdef readonly int64_t results

    def __init__(self, Lock lock, Py_ssize_t window, Py_ssize_t widest_window):
        self.lock = lock
        self.queue = deque()
        self.open_links = deque()
        self.window, self.widest_window = window, widest_window
        self.microseconds_per_call = PIPELINE_MICROSECONDS
        self.direct = True

    cpdef submit(self, Call call):
        cdef Link link
        if self.queue or not self.open_links:
            self.queue.append(call)
        else:
            link = self.open_links[0]
            link.send(call)
            self.open_links.popleft()
            link.offered = False
            self.offer(link)
            if len(link.in_flight) == 1:
                return
        self.patience -= 1
        if self.patience < 0:
            self.on_backlog()

    cdef bint submits_in_silence(self) except -1:
        """Whether the next `submit` will run compiled code alone."""
        return self.patience > 0 or (
            not self.queue and len(self.open_links) > 0 and not (<Link>self.open_links[0]).in_flight
        )

    cpdef refill(self, Link link):
        cdef Call call
        while self.queue and self.has_room(link):
            call = self.queue[0]
            if call.unresolved and not call.cancelled:
                break
            if call.cancelled:
                self.cancelled_in_queue -= 1
            else:
                link.send(call)
            self.queue.popleft()
        if link.offered and not link.in_flight and self.open_links[0] is not link:
            self.withdraw(link)
        self.offer(link)
        if self.has_backlog:
            self.on_progress(link)

    cpdef withdraw(self, Link link):
        if link.offered:
            link.offered = False
            self.open_links.remove(link)

    def narrow(self):
        self.window = 1
        self.microseconds_per_call = PIPELINE_MICROSECONDS
        for link in list(self.open_links):
            if not self.has_room(link):
                self.withdraw(link)

    cdef inline bint has_room(self, Link link) noexcept:
        return len(link.in_flight) < self.window and not 0 < self.turn_limit <= link.turns

    cdef offer(self, Link link):
        if not self.has_room(link):
            self.withdraw(link)
        elif not link.offered:
            link.offered = True
            if link.in_flight:
                self.open_links.append(link)
            else:
                self.open_links.appendleft(link)

    cdef void note_duration(self, double microseconds) noexcept:
        self.results += 1
        if self.widest_window:
            self.microseconds_per_call += (microseconds + 1 - self.microseconds_per_call) / 4
            self.window = max(1, min(<Py_ssize_t>(PIPELINE_MICROSECONDS / self.microseconds_per_call),
                                     self.widest_window))


@cython.final
cdef class Invoker:
    """Submits calls of one template to one lane."""

    cdef readonly Template template
    cdef readonly Lane lane
    cdef readonly object pins, signature
    cdef readonly set proven  # Shapes of arguments that passed every check, and need none again.
    cdef Ids ids
    cdef DirectStore store
    cdef object client, pack, submit_any, running

    def __init__(self, Template template, Lane lane, pins, signature, Ids ids, client, pack, submit_any, running):
        self.template, self.lane, self.pins, self.signature = template, lane, pins, signature
        self.ids, self.client, self.pack, self.submit_any, self.running = ids, client, pack, submit_any, running
        self.proven, self.store = set(), client.values.blobs.direct

    def invoke(self, tuple args, dict kwargs):
        cdef Lane lane = self.lane
        if not lane.direct or argument_shape(args, kwargs) not in self.proven:
            return self.submit_any(self, args, kwargs)
        if kwargs and has_reference(kwargs.values()):
            return self.submit_any(self, args, kwargs)
        if has_reference(args):
            return self.invoke_on_references(args, kwargs)
        cdef Call call = self.new_call(args, kwargs)
        cdef ObjectRef ref = call.returns
        lane.lock.acquire()
        if call.pins is not self.pins or not lane.submits_in_silence():  # Its blob may have to be announced.
            lane.lock.release()
            lane.lock.enter()
        try:
            if lane.direct:  # Another thread may have closed the lane meanwhile.
                lane.submit(call)
                if not ref._done:
                    ref._call = call
                return ref
        finally:
            lane.lock.release()
        return self.submit_any(self, args, kwargs)

    cdef invoke_on_references(self, tuple args, dict kwargs):
        cdef list inputs = [], others = list(args)
        for place, argument in enumerate(args):
            if type(argument) is ObjectRef:
                if (<ObjectRef>argument)._client is not self.client:
                    return self.submit_any(self, args, kwargs)
                inputs.append((place, argument))
                others[place] = None
        cdef Call call = self.new_call(tuple(others), kwargs)
        cdef ObjectRef ref = call.returns
        cdef Lock lock = self.lane.lock
        call.inputs, call.pins = inputs, (call.pins, inputs)
        lock.enter()
        try:
            ref._call = call
            if self.lane.direct and self.are_at_hand(inputs):
                call.inputs = [(place, (<ObjectRef>argument)._payload) for place, argument in inputs]
                self.lane.submit(call)
            else:
                self.client.inputs.submit(call)
        except Exception:  # It was refused.
            call.returns = None  # The collector cannot see this cycle, which would keep the arguments.
            raise
        finally:
            lock.release()
        return ref

    cdef bint are_at_hand(self, list inputs) except -1:
        """Whether they are few, all have values, and none would draw the call to another node."""
        cdef ObjectRef ref
        for _, ref in inputs:
            if not ref._done or ref._failed:
                return False
            if is_of_kind(ref._payload, STORED_KIND) and ref._payload[1][1] != self.client.identity.node:
                return False
        return len(inputs) <= SCALAR_ARGUMENTS_LIMIT

    cdef Call new_call(self, tuple args, dict kwargs):
        cdef ObjectRef ref = new_reference(self.client, self.ids.take())
        cdef Call call = Call.__new__(Call)
        call.id, call.template, call.lane = ref._id, self.template, self.lane
        call.returns, call.pins, call.retries = ref, self.pins, self.template.retries
        if are_scalars(args, kwargs):
            call.arguments = args
        elif type(data := pack_plain((args, kwargs))) is bytes:
            call.packed = PICKLED_KIND, data, ()
        elif self.store is not None and (blob := self.store.write_unless_drafted(data)) is not None:
            call.packed, call.pins = self.store.payload_for(STORED_KIND, blob), (self.pins, [blob])
        else:
            call.packed, carried = self.pack((args, kwargs))
            if carried:
                call.pins = (self.pins, carried)
        if self.running is not None:
            call.parent = self.running()
        return call


cpdef argument_shape(tuple args, dict kwargs):
    return (len(args), *kwargs) if kwargs else len(args)


cpdef bint are_scalars(tuple args, dict kwargs) noexcept:
    if kwargs or len(args) > SCALAR_ARGUMENTS_LIMIT:
        return False
    for argument in args:
        if not is_scalar(argument):
            return False
    return True


cdef bint has_reference(arguments) except -1:
    for argument in arguments:
        if type(argument) is ObjectRef:
            return True
    return False
