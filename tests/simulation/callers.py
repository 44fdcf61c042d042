"""A driver or a worker as a caller: its side of lanes, actors and references, without any I/O."""

from collections import Counter, deque
from dataclasses import dataclass, field

from aliquot._wire import messages
from aliquot._wire.payloads import PICKLED, failure_text
from tests.simulation.network import Wire
from tests.simulation.violations import require


@dataclass(eq=False, slots=True)
class Task:
    lane: "Lane"
    retries: int
    depth: int
    promise: int = 0  # The shared object that its result becomes.
    began: bool = False


@dataclass(eq=False)
class Lane:
    caller: "Caller"
    number: int
    spec: object
    queue: deque = field(default_factory=deque)
    leases_seen: int = 0
    reported: int = 0
    failed: bool = False

    @property
    def name(self):
        return f"task{self.number}"


@dataclass(eq=False)
class Lease:
    id: int
    lane: Lane
    worker: int
    calls: list = field(default_factory=list)  # By turn; None once answered.
    open: bool = True


class Caller:
    depth = 0

    def __init__(self, world, agent, id, driver):
        self.world, self.agent, self.id, self.driver = world, agent, id, driver or self
        self.outbox = Wire(world.network, agent.uplink)
        self.inbox = Wire(world.network, self.receive)
        self.alive = True
        self.lanes, self.lanes_by_number, self.leases = {}, {}, {}
        self.unfinished = 0
        self.holds = Counter()
        self.actors = {}  # Those that it watches, with the worker of each, or 0.
        self.expected = {}  # What to do with each answer.

    def send(self, message):
        if self.alive:
            self.outbox.send(self.id, message)

    def receive(self, message):
        getattr(self, "on_" + type(message).__name__)(message)

    def request(self, make, then=None):
        reply = self.world.new_id()
        self.expected[reply] = then
        self.send(make(reply))

    def ask(self, query, then=None):
        self.request(lambda reply: messages.Ask(reply, query), then)

    def submit(self, spec, promise=0):
        lane = self.lanes.get(spec)
        if lane is None:
            lane = self.lanes[spec] = Lane(self, self.world.new_id(), spec)
            self.lanes_by_number[lane.number] = lane
            self.send(messages.OpenLane(lane.number, spec))
        lane.queue.append(Task(lane, 2 * spec.retriable, self.depth + 1, promise))
        self.unfinished += 1
        return lane

    def pump(self, lane):
        for lease in self.leases.values():
            if lease.lane is lane and lease.open and lane.queue and not any(lease.calls):
                self._fill(lease)
        if len(lane.queue) != lane.reported and not lane.failed:
            lane.reported = len(lane.queue)
            self.send(messages.Want(lane.number, lane.reported, lane.leases_seen, lane.name))

    def finish(self, task):
        self.unfinished -= 1
        if task.promise in self.holds:
            older = [id for id in self.holds if id < task.promise]
            self.send(messages.Resolve(task.promise, (PICKLED, b"", tuple(older[-1:]))))

    def on_reply(self, lease, turn):
        task, lease.calls[turn] = lease.calls[turn], None
        if task is not None and self.alive:
            self.finish(task)
            self.pump(lease.lane)
            if not lease.open and not any(lease.calls):
                del self.leases[lease.id]

    def give_back(self, lease):
        del self.leases[lease.id]
        self.send(messages.ReturnLease(lease.id))

    def watch(self, actor):
        if actor not in self.actors:
            self.actors[actor] = 0
            self.send(messages.WatchActor(actor))

    def on_Answer(self, message):
        require(message.id in self.expected, f"client {self.id} got an answer that it did not ask for")
        if then := self.expected.pop(message.id):
            then(message.payload)

    def on_Leased(self, message):
        lane = self.lanes_by_number.get(message.lane)
        require(lane is not None, f"lease {message.lease} came for a lane that had failed")
        lane.leases_seen += 1
        lane.reported = max(0, lane.reported - 1)
        lease = self.leases[message.lease] = Lease(message.lease, lane, message.worker)
        if worker := self.world.workers.get(message.worker):
            worker.offered[lease.id] = lease
        self.pump(lane)
        if not lease.calls:
            self.give_back(lease)

    def on_LeaseClosed(self, message):
        if lease := self.leases.get(message.lease):
            lease.open = False
            unstarted, lease.calls = lease.calls[message.started :], lease.calls[: message.started]
            require(all(task and not task.began for task in unstarted), "a task that began was taken back")
            if not any(lease.calls):
                del self.leases[lease.id]
            self._requeue(lease.lane, unstarted)

    def on_WorkerGone(self, message):
        for lease in [lease for lease in self.leases.values() if lease.worker == message.worker]:
            del self.leases[lease.id]
            again = [
                task for turn, task in enumerate(lease.calls) if task and self._survives(lease, turn, message)
            ]
            self._requeue(lease.lane, again)
        for actor, worker in self.actors.items():
            if worker == message.worker:
                self.actors[actor] = 0

    def on_Recount(self, message):
        for lane in self.lanes.values():
            lane.reported = 0
            self.pump(lane)

    def on_LaneFailed(self, message):
        if lane := self.lanes_by_number.pop(message.lane, None):
            del self.lanes[lane.spec]
            lane.failed = True
            queued, lane.queue = lane.queue, deque()
            self._requeue(lane, queued)

    def on_ActorAt(self, message):
        if message.actor in self.actors:
            self.actors[message.actor] = message.worker

    def on_ActorDead(self, message):
        self.actors.pop(message.actor, None)
        collected = "last handle" in failure_text(message.failure)
        require(not (collected and message.actor in self.holds), "an actor was collected under its holder")

    def on_Cancel(self, message):
        pass

    def _fill(self, lease):
        lane = lease.lane
        most = 1 - len(lease.calls) if lane.spec.max_calls else 1 + int(self.world.random() * 3)
        for _ in range(min(most, len(lane.queue))):
            lease.calls.append(lane.queue.popleft())
        if worker := self.world.workers.get(lease.worker):
            worker.wake()

    def _survives(self, lease, turn, notice):
        task = lease.calls[turn]
        if lease.id == notice.lease and turn >= notice.started:
            require(not task.began, "a task that began was reported as unstarted")
            return True
        excused = notice.unreachable or not notice.retriable or notice.worker in self.world.stillborn
        require(task.began or excused, "a task that never began was charged with its worker's death")
        if notice.retriable and task.retries:
            task.retries, task.began = task.retries - 1, False
            return True
        self.finish(task)
        return False

    def _requeue(self, lane, tasks):
        for task in reversed(tasks):
            if lane.failed:
                self.finish(task)
            else:
                lane.queue.appendleft(task)
        self.pump(lane)


class Driver(Caller):
    def __init__(self, world, agent):
        super().__init__(world, agent, world.new_id(), None)
        self.warnings = []
        self.job = 0

    def on_Welcome(self, message):
        self.job = message.identity.job

    def on_Output(self, message):
        self.warnings += message.lines
