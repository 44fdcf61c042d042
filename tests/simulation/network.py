"""Connections that keep their own order, and are served in any order among themselves."""

from collections import deque


class Wire:
    __slots__ = ("network", "queue", "receiver")

    def __init__(self, network, receiver):
        self.network, self.receiver, self.queue = network, receiver, deque()

    def send(self, *item):
        if not self.queue:
            self.network.busy.append(self)
        self.queue.append(item)

    def drain(self):
        """Deliver everything now, as an agent reads what a dead process had sent."""
        items = list(self.queue)
        self.cut()
        for item in items:
            self.receiver(*item)

    def cut(self):
        if self.queue:
            self.queue.clear()
            self.network.busy.remove(self)


class Network:
    def __init__(self, rng):
        self.random = rng.random
        self.busy = []

    def deliver_one(self):
        busy = self.busy
        position = int(self.random() * len(busy))
        wire = busy[position]
        item = wire.queue.popleft()
        if not wire.queue:
            busy[position] = busy[-1]
            busy.pop()
        wire.receiver(*item)


class Connection:
    """A socket between a caller and a worker. What was written is still read after its writer has ended."""

    def __init__(self, network, caller, worker):
        self.caller, self.worker = caller, worker
        self.specs, self.lease, self.unanswered = {}, 0, {}  # The worker's records.
        self._to_worker, self._to_caller = Wire(network, self._at_worker), Wire(network, self._at_caller)
        self._on_frames = self._on_end = None
        self._unread = []  # Until the caller has its end.
        self.caller_is_gone = False

    def attach(self, on_frames, on_end):
        self._on_frames, self._on_end = on_frames, on_end
        for frame in self._unread:
            self._to_caller.send(frame)

    def send(self, frames):
        for frame in frames:
            self._to_worker.send(frame)

    def reply(self, frame):
        """None is the end of the file."""
        if self.caller_is_gone:
            pass
        elif self._on_frames is None:
            self._unread.append(frame)
        else:
            self._to_caller.send(frame)

    def hang_up(self, abruptly=False):
        self.caller_is_gone, self._on_frames, self._on_end = True, None, None
        self._to_caller.cut()
        if abruptly:
            self._to_worker.cut()
        self._to_worker.send(None)

    def cut(self):
        """The worker's node has vanished."""
        self._to_caller.cut()

    def _at_worker(self, frame):
        self.worker.run(self.worker.on_frame, self, frame)

    def _at_caller(self, frame):
        if frame is None:
            self.caller.run_locked(self._on_end)
        else:
            self.caller.on_reply(frame)
            self.caller.run_locked(self._on_frames, [frame])
