"""Agents and workers, as the controller hears from them."""

from aliquot._wire import messages
from aliquot._wire.payloads import failure
from tests.simulation.callers import Caller
from tests.simulation.network import Wire
from tests.simulation.violations import require

DEEPEST = 3


class Worker(Caller):
    """Takes one step for each `wake`. What takes time waits in `world.sleepers`."""

    def __init__(self, world, agent, id, driver):
        super().__init__(world, agent, id, driver)
        self.steps = Wire(world.network, self.step)
        self.booted = self.retiring = self.blocked = self.contended = self.waited = False
        self.offered = {}  # Leases that their callers know of.
        self.lease, self.has_gpu = 0, False
        self.board_lease, self.board_started, self.board_open = 0, 0, False
        self.running = None  # A lease and a turn.
        self.birth, self.is_constructed = None, False

    def wake(self):
        if self.alive and not self.steps.queue:
            self.steps.send()

    def step(self):
        if not self.booted:
            self._boot()
        elif self.running:
            self._go_on()
        elif self.retiring:
            if not self.unfinished:
                self.agent.reap(self.id)
        elif self.birth and not self.is_constructed:
            self._construct()
        elif self.lease:
            self._take_next_call()

    def close_board(self, lease):
        if lease != self.board_lease:
            return -1
        self.board_open = False
        return self.board_started

    def block(self):
        if self.running and self.lease:
            self.send(messages.TakeBack(self.lease))
        self.blocked = True
        self.send(messages.Blocked(self.lease, True))

    def end_for_good(self, reason):
        self.send(messages.Ending(failure("ActorDiedError", reason)))
        self.agent.reap(self.id)

    def finish(self, task):
        super().finish(task)
        if not self.unfinished:
            if self.blocked:
                self.blocked = False
                self.send(messages.Blocked(self.lease, False))
            self.wake()

    def on_BeginLease(self, message):
        self.lease, self.has_gpu = message.lease, bool(message.grant.gpus)
        self.contended = self.waited = False
        self.wake()

    def on_EndLease(self, message):
        if message.lease == self.lease:
            self.contended = True
            self.wake()

    def on_Retire(self, message):
        self.retiring = True
        self.wake()

    def on_BecomeActor(self, message):
        self.birth = message
        self.wake()

    def _boot(self):
        self.booted = True
        self.world.stillborn.discard(self.id)
        self.send(messages.Started(self.id))
        if self.world.random() < self.world.program.mishap:
            self.end_for_good("its environment could not be set up")
        self.wake()

    def _construct(self):
        if self.world.random() < self.world.program.mishap:
            self.end_for_good("its constructor raised an error")
        else:
            self.is_constructed = True
            self.send(messages.Constructed())

    def _take_next_call(self):
        lease, turn = self.offered.get(self.lease), self.board_started
        may_start = self.board_open and self.board_lease == self.lease and not (self.contended and turn)
        if may_start and lease and turn < len(lease.calls):
            self._begin(lease, turn)
        elif may_start and not self.waited:
            self.waited = True
            self.world.sleepers[self] = None
        else:
            self._end_lease(self.lease, False)

    def _begin(self, lease, turn):
        task, world = lease.calls[turn], self.world
        require(not task.began, "a task ran twice without a retry")
        task.began, self.running, self.depth = True, (lease, turn), task.depth
        self.board_started, self.waited = turn + 1, False
        if task.depth < DEEPEST and world.random() < world.program.nesting:
            world.program.submit(self, most=2)
        if world.random() < world.program.long_tasks:
            world.sleepers[self] = None
        else:
            self.wake()

    def _go_on(self):
        if self.blocked or self in self.world.sleepers:
            return
        (lease, turn), self.running = self.running, None
        lease.lane.caller.on_reply(lease, turn)
        if lease.lane.spec.max_calls:
            self.retiring = True
            self._end_lease(lease.id, True)
        self.wake()

    def _end_lease(self, lease, spent):
        if lease == self.lease:
            self.lease = 0
        self.offered.pop(lease, None)
        started = self.close_board(lease)
        if started >= 0 or spent:
            self.send(messages.LeaseDone(lease, started, spent))


class Agent:
    """The head's agent calls the controller; the others have a connection each way."""

    def __init__(self, world, spec):
        self.world, self.spec = world, spec
        self.up, self.down = Wire(world.network, self._reach_head), Wire(world.network, self._deliver)
        self.uplink = self._reach_head if spec.head else self.up.send
        self.downlink = self._deliver if spec.head else self.down.send
        self.chores = Wire(world.network, self.reap)
        self.clients, self.jobs, self.blobs = {}, {}, set()
        self.alive = True

    def reap(self, id, start_error=None):
        """The process and its whole tree are gone."""
        client = self.clients.pop(id, None)
        if client is None:
            return
        self._stop(client)
        client.outbox.drain()
        if isinstance(client, Worker):
            started = client.close_board(client.board_lease)
            exit = messages.WorkerExited(id, id, None, 9, "", start_error, started, b"", ())
            self.uplink(0, exit._replace(lease=client.board_lease))
        else:
            self.uplink(0, messages.DriverLeft(id))

    def vanish(self):
        self.alive = False
        for client in self.clients.values():
            self._stop(client)
            client.outbox.cut()
        for wire in (self.up, self.down, self.chores):
            wire.cut()
        del self.world.agents[self.spec.id]

    def _stop(self, client):
        client.alive = False
        client.inbox.cut()
        self.world.forget(client)
        if isinstance(client, Worker):
            client.steps.cut()

    def _reach_head(self, client, message):
        self.world.submit(self.spec.id, client, message)

    def _deliver(self, id, message):
        kind = type(message)
        if not id:
            getattr(self, "on_" + kind.__name__)(message)
        elif client := self.clients.get(id):
            if kind is messages.BeginLease:
                require(not client.running, "a worker was leased again in the middle of a task")
                client.board_lease, client.board_started, client.board_open = message.lease, 0, True
            elif kind is messages.EndLease and message.now and message.lease == client.board_lease:
                self.uplink(0, messages.LeaseClosed(id, message.lease, client.close_board(message.lease)))
            client.inbox.send(message)

    def on_AddJob(self, message):
        self.jobs[message.job] = self.world.drivers_by_namespace[message.spec.namespace]

    def on_DropJob(self, message):
        del self.jobs[message.job]

    def on_StartWorker(self, message):
        world, id = self.world, message.worker
        worker = self.clients[id] = world.workers[id] = Worker(world, self, id, self.jobs[message.job])
        world.stillborn.add(id)
        if world.random() < world.program.mishap:
            self.chores.send(id, "no process could be made")
        else:
            worker.wake()

    def on_KillWorker(self, message):
        if message.worker not in self.clients:
            return
        if message.grace:
            self.world.deadlines.append((self, message.worker))
        else:
            self.chores.send(message.worker)

    def on_FreeBlob(self, message):
        holders = [caller.id for caller in self.world.callers() if message.blob in caller.holds]
        require(not holders, f"blob {message.blob} was freed while {holders} held it")
        self.blobs.discard(message.blob)

    def on_Dismiss(self, message):
        self.vanish()
