"""The real controller, with agents and workers that are played by the test. No process starts."""

import itertools
from collections import defaultdict

from aliquot._control.controller import Controller
from aliquot._core import WHOLE
from aliquot._wire import messages
from aliquot._wire.specs import ActorSpec, GroupSpec, JobSpec, Needs, NodeSpec, TaskSpec

DRIVER = 1 << 56


def amounts(**wanted):
    return tuple((name, round(amount * WHOLE)) for name, amount in sorted(wanted.items()) if amount)


def node_spec(name, labels=None, **offer):
    devices = tuple((str(position), None, None) for position in range(offer.get("GPU", 0)))
    return NodeSpec(name, name, "", name, dict(amounts(**offer)), labels or {}, devices, False)


def job_spec(**facts):
    return JobSpec("", "python", {}, (), "", (), b"", True, "")._replace(**facts)


class Rig:
    """Each method sends its messages and settles. Workers start, and actors are constructed, at once."""

    def __init__(self, controller=None, **offer):
        """With an offer, there is a node named "home" that has it, and a driver there."""
        self.controller = controller or Controller()
        self.state = self.controller.state
        self.now = 0.0
        self.sent = []  # Every (client, message) so far.
        self.new_id = itertools.count(1 << 50).__next__
        self._leased, self._callers = defaultdict(list), {}
        if offer:
            self.add_node("home", **offer)
            self.add_driver()

    def add_node(self, name, labels=None, **offer):
        self.report(name, messages.NodeJoined(node_spec(name, labels, **offer)))

    def add_driver(self, client=DRIVER, node="home", **facts):
        self.controller.handle(self.now, node, client, messages.Join(job_spec(**facts), ""))
        self.settle()
        return client

    def report(self, node, message):
        self.controller.handle(self.now, node, 0, message)
        self.settle()

    def tell(self, message, client=DRIVER):
        self.controller.handle(self.now, self.state.clients[client].node.spec.id, client, message)
        self.settle()

    def settle(self):
        while actions := self.controller.settle(self.now):
            for node, client, message in actions:
                self.sent.append((client, message))
                if type(message) is messages.Leased:
                    self._leased[message.lane].append(message)
                elif type(message) is messages.StartWorker:
                    self.controller.handle(self.now, node, message.worker, messages.Started(message.worker))
                elif type(message) is messages.BecomeActor:
                    self.controller.handle(self.now, node, client, messages.Constructed())

    def wait(self, seconds):
        until = self.now + seconds
        while (wake_at := self.controller.wake_at) is not None and wake_at <= until:
            self.now = wake_at
            self.settle()
        self.now = until

    def payload_of(self, query, client=DRIVER):
        reply = self.new_id()
        self.tell(messages.Ask(reply, query), client)
        return next(answer.payload for answer in reversed(self.all(messages.Answer)) if answer.id == reply)

    def ask(self, query, client=DRIVER):
        return self.payload_of(query, client)[1]

    def all(self, kind):
        return [message for _, message in self.sent if type(message) is kind]

    def warnings(self):
        return [line for output in self.all(messages.Output) for line in output.lines]

    def submit(self, tasks=1, client=DRIVER, needs=None, **wanted):
        """Open a lane with this many tasks, and return its number."""
        lane = self.new_id()
        self._callers[lane] = client
        self.tell(messages.OpenLane(lane, TaskSpec(needs or Needs(amounts(**wanted)), b"", 0, True)), client)
        self.want(lane, tasks)
        return lane

    def want(self, lane, tasks):
        self.tell(messages.Want(lane, tasks, len(self._leased[lane]), "task"), self._callers[lane])

    def leases(self, lane):
        """Those that have not ended."""
        return [each for each in self._leased[lane] if each.lease in self.state.leases]

    def block(self, leased, blocked=True):
        self.tell(messages.Blocked(leased.lease, blocked), leased.worker)

    def finish(self, leased, started=1):
        self.tell(messages.LeaseDone(leased.lease, started, False), leased.worker)

    def exit(self, worker, **facts):
        exited = messages.WorkerExited(worker, worker, 0, None, "", None, 0, b"", ())._replace(**facts)
        self.report(self.state.workers[worker].node.spec.id, exited)

    def create_actor(self, needs=None, client=DRIVER, **wanted):
        id, needs = self.new_id(), needs or Needs(amounts(**wanted))
        spec = ActorSpec(id, "Actor", needs, b"", None, None, (), "", "", False, 0, False, 1, {}, False, ())
        self.tell(messages.CreateActor(0, spec), client)
        return self.state.actors[id]

    def end_actor(self, actor):
        worker = actor.worker
        self.tell(messages.KillActor(actor.spec.id, True))
        if worker is not None:
            self.exit(worker.id)

    def create_group(self, *bundles, strategy="PACK"):
        spec = GroupSpec(self.new_id(), tuple(amounts(**each) for each in bundles), strategy, (), "", False)
        self.tell(messages.CreateGroup(0, spec))
        return self.state.groups[spec.id]

    def remove_group(self, group):
        self.tell(messages.RemoveGroup(group.spec.id))
