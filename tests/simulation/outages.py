"""Heads that die and start again, partitions, and a second head that takes over while the first still leads.

The real journal rows and the real `Reporter` run here. What a node's devices carry is judged from the
orders that reach the node and the processes that live there, whichever head believes what.
"""

import random
from collections import Counter, defaultdict

from aliquot._control.restart import rows
from aliquot._control.restart.journalled import JournalledController
from aliquot._core import WHOLE, decode_message, encode_message
from aliquot._node.cluster.reporter import Reporter
from aliquot._wire import messages
from aliquot._wire.specs import Epoch
from tests.simulation.network import Wire
from tests.simulation.violations import require


class Link:
    """An agent's connection to whichever head it obeys."""

    def __init__(self, outages, agent):
        self.outages, self.world, self.agent = outages, outages.world, agent
        self.reporter = Reporter(self._deliver)
        self.up, self.down = Wire(self.world.network, self._at_head), Wire(self.world.network, self._at_node)
        self.head, self.reporter.send = self.world.controller, self.up.send
        self.held = None  # During a partition: what each end has sent.
        self._report = []
        self.shares = {}  # Of each worker that was granted any.

    def send_down(self, client, message):
        if self.head is self.world.controller:
            self.down.send(client, message)

    def break_off(self, rng):
        """A part of what the head had sent still arrives."""
        sent = [] if self.held else list(self.down.queue)
        self.held = self.head = self.reporter.send = None
        self.up.cut()
        self.down.cut()
        for item in sent[: rng.randint(0, len(sent))]:
            self._at_node(*item)

    def report(self):
        self.head, self._report = self.world.controller, []
        self.reporter.report_to(self.up.send)

    def heal(self):
        held, self.held = self.held, None
        for wire, items in zip((self.up, self.down), held, strict=True):
            later = list(wire.queue)
            wire.cut()
            for item in (*items, *later):
                wire.send(*item)

    def _at_head(self, client, message, serial):
        world, node = self.world, self.agent.spec.id
        if self.held:
            self.held[0].append((client, message, serial))
        elif not self.agent.alive:
            pass
        elif self.head is not world.controller:
            self.outages.tell_rival(node, client, message, serial)
        elif node not in self.head.state.awaited_nodes:
            world.submit(node, client, message, serial)
        else:
            self._report.append((client, _as_sent(message), serial))
            if type(message) is messages.NodeReport:
                if world.trace:
                    world.trace("\n".join(f"{world.events:6} {node} reports {part}" for part in self._report))
                self.head.take_report(world.now, node, self._report)
                world.settle_soon()

    def _at_node(self, client, message):
        if self.held:
            self.held[1].append((client, message))
        elif self.agent.alive:
            if type(message) in (messages.BeginLease, messages.BecomeActor):
                self._check_grant(client, message)
            self.reporter.from_head(client, _as_sent(message) if type(message) is messages.Lent else message)

    def _deliver(self, client, message):
        if type(message) is messages.WorkerGone and client in self.agent.clients:
            self.outages.credit_preemption(self.agent.clients[client], message.worker)
        if type(message) is not messages.KeepSmallValues:
            self.agent.deliver(client, message)

    def _check_grant(self, worker, order):
        """Before the agent's own check, so that it is the heads that are judged."""
        if worker not in self.agent.clients:
            return
        self.shares = {id: gpus for id, gpus in self.shares.items() if id in self.agent.clients}
        self.shares[worker], taken = order.grant.gpus, Counter()
        for gpus in self.shares.values():
            taken.update(dict(gpus))
        if max(taken.values(), default=0) > WHOLE:
            raise GrantedTwice(f"a GPU of {self.agent.spec.id} is granted past 1")
        if type(order) is messages.BecomeActor:
            last = self.outages.bodies.get(order.spec.id)
            require(last not in self.world.workers, "an actor has two processes")
            self.outages.bodies[order.spec.id] = worker


class GrantedTwice(Exception):
    """Unlike other violations, this is not excused once there are two heads."""


class Outages:
    """It draws its own random numbers, so the seeds that do not use it are left as they were."""

    def __init__(self, world, is_used):
        self.world, self.is_used, self.rng = world, is_used, random.Random(f"outages {world.seed}")
        self.rate = self.rng.choice((0.003, 0.01, 0.03))
        self.journal = defaultdict(dict)
        self.links, self.bodies = {}, {}
        self.restarts = 0
        self.is_down = self.is_recovering = False
        self.rival = None  # The older of two heads.
        self._preempted = set()

    def new_controller(self):
        stored = {
            kind: {key: decode_message(row) for key, row in of.items()} for kind, of in self.journal.items()
        }
        controller = JournalledController(Epoch("", self.restarts, ""), stored)
        self._store(controller)
        return controller

    def connect(self, agent):
        link = self.links[agent.spec.id] = Link(self, agent)
        agent.uplink, agent.downlink = link.reporter.from_node, link.send_down

    def settled(self, actions):
        """Call before the head's messages leave."""
        world = self.world
        for *_, order in actions:
            for _, id in order.spec.inputs if type(order) is messages.BecomeActor else ():
                record = world.controller.state.objects.get(id)
                is_promised = record and record.producer and not record.size  # A blob is only being remade.
                require(not is_promised, "an actor is begun before its arguments are known")
        self._store(world.controller)
        self._preempted.update(
            id for id, worker in world.controller.state.workers.items() if worker.preempted
        )

    def check_again_if_recovered(self):
        if self.is_recovering and self.world.controller._recovery is None:
            self.is_recovering = False
            self.world.checker.take_over()

    def credit_preemption(self, caller, worker):
        """The checks of priorities cannot follow a victim from one head to the next."""
        for invocation in caller.unfinished.values() if self.restarts and worker in self._preempted else ():
            if invocation.worker is not None and invocation.worker.id == worker:
                invocation.retries += 1
                invocation.may_lose_retries = True

    def maybe_act(self):
        if not self.is_used:
            return
        if (self.is_down or self.is_recovering) and self.rng.random() < 10 * self.rate:
            self._mend()
        if self.rng.random() < self.rate:
            self.rng.choice((self._kill_head, self._partition, self._mend, self._mend))()
        elif self.rng.random() < 0.03:
            self._checkpoint()

    def mend_all(self):
        while self.is_used and self._mend(may_lose=False):
            pass

    def at_rest(self):
        """Three rounds later, the journal shows the whole state, and agents keep nothing to repeat."""
        if not self.is_used:
            return
        for _ in range(4):
            self._checkpoint()
            self.world.rest()
        state, expected = self.world.controller.state, {}
        for record in (
            *state.nodes.values(),
            *state.jobs.values(),
            *state.groups.values(),
            *state.actors.values(),
        ):
            expected |= rows.describe(state, record)
        expected |= {("object", id): rows.describe_object(record) for id, record in state.objects.items()}
        for kind in ("node", "job", "group", "actor", "object"):
            kept = {key: _essence(kind, decode_message(row)) for key, row in self.journal[kind].items()}
            true = {
                key: _essence(of, _as_stored(row))
                for (of, key), row in expected.items()
                if of == kind and row
            }
            require(
                kept.keys() == true.keys(), f"the journal has the wrong {kind}s: {kept.keys() ^ true.keys()}"
            )
            for key, row in true.items():
                stale = {
                    name: (kept[key][name], value) for name, value in row.items() if kept[key][name] != value
                }
                require(not stale, f"a {kind} has changed with no call of state.changed: {stale}")
        require(not self.journal["receipt"], "receipts are never forgotten")
        for link in self._living():
            memory = link.reporter
            require(
                not memory._recent and memory._clients.keys() <= link.agent.clients.keys(),
                "an agent never forgets",
            )

    def usurp(self):
        """A second head opens the journal. The first goes on leading the nodes that have not noticed."""
        self.mend_all()
        self.world.rest()
        self.rival = self.world.controller
        self.restarts += 1
        self._start_head()

    def tell_rival(self, node, client, message, serial):
        self.rival.handle(self.world.now, node, client, message, serial)
        for node, client, message in self.rival.settle(self.world.now):
            if self.links[node].head is self.rival:
                self.links[node].down.send(client, message)

    def _living(self):
        return [link for link in self.links.values() if link.agent.alive]

    def _store(self, controller):
        for (kind, key), row in controller.take_writes().items():
            if row is None:
                self.journal[kind].pop(key, None)
            else:
                self.journal[kind][key] = encode_message(row)

    def _checkpoint(self):
        if not self.is_down:
            self.world.controller.checkpoint()
            self.world.settle_soon()

    def _kill_head(self):
        if self.is_down:
            return
        if self.world.trace:
            self.world.trace(f"{self.world.events:6} the head is killed")
        if self.rng.random() < 0.5:  # It has just written, and is sending.
            self.world.settle()
        self.is_down, self.restarts = True, self.restarts + 1
        for link in self._living():
            if link.head is self.world.controller:
                link.break_off(self.rng)

    def _start_head(self):
        self.world.controller = self.new_controller()
        self.is_down, self.is_recovering = False, True
        self.world.settle_soon()

    def _partition(self):
        if connected := [link for link in self._living() if link.head and not link.held]:
            self.rng.choice(connected).held = [], []

    def _mend(self, may_lose=True):
        """Take one step towards a whole cluster, and return whether there was one to take."""
        if self.is_down:
            self._start_head()
            return True
        world = self.world
        nodes = world.controller.state.nodes
        apart = [each for each in self._living() if each.held or each.head is not world.controller]
        silent = [self.links[id] for id in nodes if not self.links[id].agent.alive]
        if not (apart or silent):
            return False
        link = self.rng.choice(apart + silent)
        id = link.agent.spec.id
        outlasts_its_lease = may_lose and id != "head" and self.rng.random() < 0.1
        if link in silent or id not in nodes or outlasts_its_lease:
            world.lose(link.agent)
        elif link.head is world.controller:
            link.heal()
        else:
            link.break_off(self.rng)
            link.report()
        return True


def _as_stored(value):
    return decode_message(encode_message(value))


def _as_sent(message):
    return messages.from_frame(_as_stored(messages.to_frame(message)))


def _essence(kind, row):
    """Without what a restart does not need to be fresh: what only describes, and what agents report."""
    if kind == "actor":
        worker = row["worker"] and {
            name: row["worker"][name] for name in ("id", "node", "ending", "retriable")
        }
        state = row["state"].replace("DEPENDENCIES_UNREADY", "PENDING_CREATION")
        needs = row["queued_needs"] if state == "RESTARTING" else None
        return row | {"worker": worker, "state": state, "queued_needs": needs, "client": None}
    return row | {name: None for name in ("driver", "client") if name in row}
