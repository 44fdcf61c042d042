"""What the program knows of each call and stream, against which the calling side's doings are judged."""

from aliquot._client.shell.generator import ObjectRefGenerator
from aliquot._client.state.actor_lane import ActorLane
from aliquot._wire.payloads import FAILURE
from tests.simulation.violations import require


class Invocation:
    """A call ends once, with what its last run gave. It runs once, and again only for a retry."""

    def __init__(self, caller, invoker, result):
        world, lane = caller.world, invoker.lane
        streams = isinstance(result, ObjectRefGenerator)
        ref = result.completed() if streams else result[0] if type(result) is list else result
        self.id, self.caller, self.call = ref._id, caller, ref._call
        self.retries, self.depth = invoker.template.retries, caller.depth + 1
        self.ordered_by = lane if isinstance(lane, ActorLane) and lane.ordered else None
        self.items = int(world.random() * 5) if streams else 0
        self.stream_argument = None  # The position and length of a stream among its arguments.
        self.runs, self.worker, self.outcome = 0, None, None
        self.ended = self.may_lose_retries = False
        caller.unfinished[self.id] = self
        with caller.lock:
            caller.client.references.when_done(ref, self._end)

    def begin(self, worker):
        require(self.runs <= self.retries, "a call ran again without a retry")
        elsewhere = self.worker not in (None, worker) and self.worker.alive and self.worker.invocation is self
        require(not elsewhere, "a call runs on two workers at once")
        if self.ordered_by:
            latest = worker.latest_calls.get(self.ordered_by, 0)
            require(latest < self.id, "an actor's calls ran out of order")
            worker.latest_calls[self.ordered_by] = self.id
        self.runs, self.worker = self.runs + 1, worker

    def _end(self, ref):
        self.ended, self.call = True, None
        if not self.caller.alive:
            return
        payload = ref._payload
        self.caller.world.precedence.ended(self, payload)
        if not ref._failed:
            require(self.runs and payload == self.outcome, "a call ended with a value that it did not return")
        elif payload[0] == FAILURE and payload[1][0] in ("WorkerCrashedError", "NodeDiedError"):
            spent = self.runs > self.retries or self.may_lose_retries or "consumer" in payload[1][2]
            require(spent, "a task that never began was charged with its worker's death")
        self.caller.finish(self)


class Reader:
    """Reads a stream whose items are their own positions. It may give up, or hand the stream on."""

    def __init__(self, caller, stream, position, length):
        self.caller, self.stream, self.position, self.length = caller, stream, position, length
        self.failed = False
        caller.world.readers[self] = None
        self._read()

    def _read(self, _=None):
        world = self.caller.world
        if world.random() < 0.05:
            return self._stop()
        if not self.failed and not self.stream._stream.is_paced and world.random() < 0.1:
            world.program.hand_on(self.caller, self.stream, self.position, self.length)
        try:
            item = self.stream._take(StopIteration)
        except StopIteration:
            require(self.failed or self.position == self.length, "a stream lost an item")
            return self._stop()
        if item is None:
            self.caller.then(self.stream._signal(), self._read)
        else:
            self.caller.then(item, self._check)

    def _check(self, item):
        require(not self.failed, "a stream went on after its error")
        self.failed = item._failed
        require(self.failed or item._payload == self.position, "a stream's items came out of order")
        self.position += 1
        self._read()

    def _stop(self):
        self.stream = None
        del self.caller.world.readers[self]
