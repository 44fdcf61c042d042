"""A driver or a worker as a caller: the real calling side, with ports that lead into the simulation."""

from collections import Counter, deque
from types import SimpleNamespace

from aliquot._client import submit
from aliquot._client.state.calling import CallingState
from aliquot._core import FrameDecoder, Lock
from aliquot._wire import calls, messages, queries
from aliquot._wire.payloads import FAILURE, PICKLED, failure_text, references_in
from tests.simulation.invocations import Invocation
from tests.simulation.network import Wire
from tests.simulation.violations import require

ANY_ARGUMENTS = SimpleNamespace(check=lambda args, kwargs: None)


def payload_of(refs):
    return PICKLED, b"", tuple(ref._id for ref in refs)


def _pack(arguments):
    """A list among the arguments stands for a value with references in it, which are shared already."""
    carried = [ref for argument in arguments[0] if type(argument) is list for ref in argument]
    return payload_of(carried), carried


class Client(CallingState):
    """Adds what `submit` and a stream's reader use of a real client's shell."""

    inherited = False
    waiting = SimpleNamespace(host=None)
    values = SimpleNamespace(pack=_pack, pack_local=_pack, blobs=SimpleNamespace(direct=None))


class Process:
    """The `Ports` of one client. Nothing blocks here, so a program says what to do `then`."""

    cpus = 2

    def __init__(self, world, agent, id):
        self.world, self.agent, self.id = world, agent, id
        self.alive = True
        self.client, self.lock = None, Lock()
        self.outbox = Wire(world.network, agent.from_client)
        self.inbox = Wire(world.network, self.receive)
        self.steps = Wire(world.network, self.run)
        self.sockets = deque()  # Those that came with messages.
        self.connections = {}  # By channel.
        self.chores = []

    def send(self, message):
        if self.alive:
            self.outbox.send(self.id, message)

    post = send

    def attach(self, channel, on_frames, on_end):
        connection = self.connections[channel] = self.sockets.popleft()
        connection.attach(on_frames, on_end)
        return True

    def discard_socket(self):
        self.sockets.popleft().hang_up()

    def close(self, channel):
        if connection := self.connections.pop(channel, None):
            connection.hang_up()
        channel.close()

    def now(self):
        return self.world.now

    def call_later(self, seconds, callback):
        timers = self.world.timers if seconds < 1 else self.world.timeouts
        timers.append((self.world.now + seconds, self, callback))

    def defer(self, chore):
        if self.alive:
            self.chores.append(chore)
            if len(self.chores) == 1:
                self.steps.send(self.run_chores)

    def report_unseen(self, error):
        pass

    def run_chores(self):
        with self.lock:
            chores, self.chores = self.chores, []
            for chore in chores:
                chore()

    def run(self, step, *args):
        """Run code in this process, and send the frames that it wrote."""
        if self.alive:
            step(*args)
            for channel, connection in self.connections.items():
                if channel.unsent:
                    connection.send(FrameDecoder().feed(channel.take_unsent()))

    def run_locked(self, step, *args):
        with self.lock:
            self.run(step, *args)

    def receive(self, message):
        kind = type(message)
        if own := getattr(self, "on_" + kind.__name__, None):
            self.run(own, message)
        if self.client and kind in self.client.handlers:
            self.run_locked(self.client.handlers[kind], message)
        else:
            require(own, f"client {self.id} got a {kind.__name__}, which it cannot handle")

    def then(self, ref, step):
        def on_done(done):
            if self.alive:
                self.steps.send(step, done)

        with self.lock:
            self.client.references.when_done(ref, on_done)


class Caller(Process):
    depth = 0

    def __init__(self, world, agent, id, driver):
        super().__init__(world, agent, id)
        self.driver = driver or self
        self.refs = {}  # The program's variables, by id.
        self.unfinished = {}  # Its invocations, by id.
        self.promised = Counter()  # Holds that workers made in its name, for replies that have not come.

    def start(self, identity):
        self.client = Client(self, identity)
        references = self.client.references
        settle = references.settle

        def settle_once(ref, *outcome):
            require(not ref._done, f"the call behind {ref} ended twice")
            settle(ref, *outcome)

        references.settle = settle_once
        self.world.losses.watch(self)

    def stop(self, abruptly):
        self.alive = False
        self.inbox.cut()
        self.steps.cut()
        for connection in (*self.connections.values(), *self.sockets):
            connection.hang_up(abruptly)
        self.connections.clear()
        self.refs.clear()
        if self.client:
            with self.lock:
                self.client.fail_everything("It has ended.")
            require(all(each.ended for each in self.unfinished.values()), "a call outlived a shutdown")
        self.unfinished.clear()
        self.chores.clear()

    def new_id(self):
        return self.client.requests.ids.take()

    def request(self, make, then=None):
        answer = self.client.requests.request(make)
        if then:
            self.then(answer, lambda done: then(done._payload))
        return answer

    def ask(self, query, then=None):
        return self.request(lambda reply: messages.Ask(reply, query), then)

    def share(self, refs, then):
        """As pickling does: `then` comes once the controller knows of the references."""
        for ref in refs:
            self.client.references.share(ref)
        if refs:
            self.ask(queries.Barrier(), lambda _: then())
        else:
            then()

    def keep(self, ref):
        self.refs[ref._id] = ref

    def holds(self, id):
        return id in self.refs and self.refs[id]._hold is not None

    def invoker(self, lane, spec, retries, pins=()):
        return submit.invoker(self.client, lane, spec, retries, pins, ANY_ARGUMENTS)

    def invoke(self, invoker, *args):
        result = invoker.invoke(args, {})
        return Invocation(self, invoker, result), result

    def finish(self, invocation):
        del self.unfinished[invocation.id]

    def report_exactly(self):
        with self.lock:
            self.run_chores()
            self.client.routes.report_exactly()

    def on_reply(self, frame):
        """Called before the real link gets the frame."""
        payloads = frame[2] if frame[0] == calls.RESULTS else [frame[3 if frame[0] == calls.ITEM else 2]]
        self.promised.subtract(id for payload in payloads for id in references_in(payload))

    def on_Answer(self, message):
        asked = message.id in self.client.requests.expected
        require(asked, f"client {self.id} got an answer that it did not ask for")
        payload = message.payload
        if type(payload) is tuple and payload[0] == FAILURE and "no longer exists" in failure_text(payload):
            require(not self.holds(message.id), f"object {message.id} was lost while {self.id} held it")

    def on_ActorDead(self, message):
        collected = "last handle" in failure_text(message.failure)
        require(not (collected and self.holds(message.actor)), "an actor was collected under its holder")

    def on_WorkerGone(self, message):
        if message.unreachable or not message.retriable or message.worker in self.world.stillborn:
            for call in self.client.links.calls_in_flight():
                if call.link.worker == message.worker and call.id in self.unfinished:  # Or it timed out.
                    self.unfinished[call.id].may_lose_retries = True


class Driver(Caller):
    def __init__(self, world, agent):
        super().__init__(world, agent, world.new_id(), None)
        self.warnings, self.first_steps = [], []

    def on_Welcome(self, message):
        self.start(message.identity._replace(node=self.agent.spec.id))
        for step in self.first_steps:
            step()

    def on_Output(self, message):
        self.warnings += message.lines
