"""Agents, as the controller and clients hear from them."""

from aliquot._core import Channel
from aliquot._wire import messages
from tests.simulation.network import Connection, Wire
from tests.simulation.violations import require
from tests.simulation.workers import Worker


class Agent:
    """The head's agent calls the controller; the others have a connection each way."""

    def __init__(self, world, spec):
        self.world, self.spec = world, spec
        self.up, self.down = Wire(world.network, self._reach_head), Wire(world.network, self.deliver)
        self.uplink = self._reach_head if spec.head else self.up.send
        self.downlink = self.deliver if spec.head else self.down.send
        self.chores = Wire(world.network, self.reap)
        self.clients, self.jobs, self.blobs = {}, {}, set()
        self.ended = set()  # Workers.
        self.early_connects = {}  # By the worker that is yet to be started.
        self.alive = True
        if world.outages.is_used:
            world.outages.connect(self)

    def from_client(self, client, message):
        self.world.checker.note(message)
        if type(message) is not messages.Connect:
            self.uplink(client, message)
        elif caller := self.clients.get(client):
            self.world.agents.get(message.node, self).connect(caller, message)

    def connect(self, caller, message):
        worker = self.clients.get(message.worker)
        if worker is None and message.node == self.spec.id and message.worker not in self.ended:
            self.early_connects.setdefault(message.worker, []).append((caller, message))
        elif caller.alive:
            if worker:
                worker.callers.append(Connection(self.world.network, caller, worker))
                caller.sockets.append(worker.callers[-1])
            caller.inbox.send(messages.Connected(message.worker, worker is not None, ""))

    def reap(self, id, start_error=None):
        """The process and its whole tree are gone."""
        client = self.clients.pop(id, None)
        if client is None:
            return
        self._stop(client, abruptly=False)
        client.outbox.drain()
        if isinstance(client, Worker):
            self.ended.add(id)
            started, journal = client.close_board(client.board_lease), Channel()
            for frame in client.journal:
                journal.post(frame)
            exit = messages.WorkerExited(id, id, None, 9, "", start_error, started, journal.take_unsent(), ())
            self.uplink(0, exit._replace(lease=client.board_lease))
        else:
            self.uplink(0, messages.DriverLeft(id))

    def vanish(self):
        self.alive = False
        for client in self.clients.values():
            self._stop(client, abruptly=True)
            client.outbox.cut()
        for wire in (self.up, self.down, self.chores):
            wire.cut()
        del self.world.agents[self.spec.id]

    def _stop(self, client, abruptly):
        client.stop(abruptly)
        self.world.forget(client)

    def _reach_head(self, client, message):
        self.world.submit(self.spec.id, client, message)

    def deliver(self, id, message):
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
        worker = Worker(world, self, id, self.jobs[message.job], message.is_actor)
        self.clients[id] = world.workers[id] = worker
        world.stillborn.add(id)
        if world.random() < world.program.mishap:
            self.chores.send(id, "no process could be made")
        else:
            worker.wake()
        for caller, connect in self.early_connects.pop(id, ()):
            self.connect(caller, connect)

    def on_KillWorker(self, message):
        if message.worker not in self.clients:
            return
        if message.grace:
            self.world.deadlines.append((self, message.worker))
        else:
            self.chores.send(message.worker)

    def on_FreeBlob(self, message):
        holders = [caller.id for caller in self.world.drains.members() if caller.holds(message.blob)]
        require(not holders, f"blob {message.blob} was freed while {holders} held it")
        self.blobs.discard(message.blob)

    def on_CopyBlob(self, message):
        self.world.drains.copy(self, message.blob)

    def on_Draining(self, message):
        pass  # No node here joins again.

    def on_Dismiss(self, message):
        self.vanish()
