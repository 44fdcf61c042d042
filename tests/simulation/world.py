"""One seeded history: the real controller, ledger and calling side, among simulated agents and workers."""

import itertools
import random
from contextlib import suppress

from aliquot._control.controller import Controller
from aliquot._wire import messages
from tests.simulation import audits
from tests.simulation.checker import Checker
from tests.simulation.devices import Devices
from tests.simulation.drains import Drains
from tests.simulation.losses import Losses
from tests.simulation.network import Network, Wire
from tests.simulation.outages import Outages
from tests.simulation.precedence import Precedence
from tests.simulation.program import Program
from tests.simulation.resizing import Resizing
from tests.simulation.violations import Violation, require

ROUNDS = 4
MOST_EVENTS_TO_REST = 100_000


class World:
    def __init__(self, seed, trace=None, outages=None, actions=None, more_nodes=0):
        """By default every third seed has outages, and programs take every kind of action."""
        self.seed, self.trace, self.more_nodes = seed, trace, more_nodes
        self.rng = random.Random(seed)
        self.random = self.rng.random
        self.new_id = itertools.count(1 << 20).__next__
        self.network = Network(self.rng)
        self.outages = Outages(self, seed % 3 == 2 if outages is None else outages)
        self.controller = self.outages.new_controller() if self.outages.is_used else Controller()
        self.now, self.events, self.handled = 0.0, 0, 0
        self.agents, self.drivers, self.workers = {}, {}, {}
        self.drivers_by_namespace = {}
        self.sleepers = {}  # Workers in a long task, or lingering on an idle lease.
        self.timers, self.timeouts = [], []  # Clients' short and long ones. The long fire only at rest.
        self.readers = {}  # Of streams.
        self.deadlines = []  # Workers that are killed unless they exit first.
        self.stillborn = set()  # Workers that have not reached their first line.
        self._settling = Wire(self.network, self.settle)
        self.checker = Checker(self)
        self.precedence = Precedence(self)
        self.losses = Losses(self)
        self.drains = Drains(self)
        self.devices = Devices(self, actions is None and seed % 5 in (1, 3))
        self.resizing = Resizing(self, actions is None and seed % 5 in (3, 4))
        self.program = Program(self, actions)

    def run(self):
        try:
            self.program.begin()
            for _ in range(ROUNDS):
                self._live(self.rng.choice((100, 400, 1000)))
                self.outages.mend_all()
                self.pause()
                audits.every_waiting_task_is_asked_for(self)
                self.rest()
                audits.at_rest(self)
                self.precedence.at_rest()
                self.losses.at_rest()
                self.drains.at_rest()
                self.devices.at_rest()
                self.resizing.at_rest()
                self.outages.at_rest()
            self.program.drop_everything()
            self.rest()
            audits.nothing_is_held_for_no_reason(self)
            self.program.end_drivers()
            self.rest()
            audits.only_detached_work_is_left(self)
            self.program.end_detached_work()
            audits.everything_is_forgotten(self)
            self.outages.at_rest()
        except Exception as error:
            raise Violation(
                f"Seed {self.seed}, event {self.events}: {error!r}\n"
                f"Replay it with: python -m tests.simulation --seed {self.seed} --trace"
                + f" --more-nodes {self.more_nodes}"
                * bool(self.more_nodes)
            ) from error
        return self

    def run_with_two_heads(self):
        """Messages are lost for good here, so calls may go wrong. No GPU may be granted twice."""
        self.program.begin()
        self._live(300)
        self.outages.usurp()
        with suppress(Violation):
            for _ in range(ROUNDS - 1):
                self._live(600)
                self.outages.usurp()
            self._live(600)
        return self

    @property
    def is_checked(self):
        """Whether the controller has the whole truth, and can be held to it."""
        return not (self.outages.is_down or self.outages.is_recovering or self.outages.rival)

    def submit(self, node, client, message, *serial):
        """As the head does: handle the message now, and settle after those that arrive with it."""
        if self.outages.is_down:
            return
        if self.trace:
            self.trace(f"{self.events:6} {node}/{client} -> {message}")
        self.handled += 1
        if self.is_checked:
            self.checker.before(node, client, message)
            self.resizing.before(message)
        self.controller.handle(self.now, node, client, message, *serial)
        if self.is_checked:
            self.checker.after(node, client, message)
            self.resizing.after(message)
        self.settle_soon()

    def settle_soon(self):
        if not self._settling.queue:
            self._settling.send()

    def settle(self):
        if self.outages.is_down:
            return
        actions = self.controller.settle(self.now)
        if self.trace:
            for node, client, message in actions:
                self.trace(f"{self.events:6} {node}/{client} <- {message}")
        others = self.drains.settled(actions)
        self.devices.settled()
        self.resizing.settled()
        if self.is_checked:
            self.checker.settled(actions)
        if not self.outages.restarts:
            self.precedence.settled(others)
        if self.outages.is_used:
            self.outages.settled(actions)
            self.outages.check_again_if_recovered()
        for node, client, message in actions:
            if agent := self.agents.get(node):
                agent.downlink(client, message)

    def pass_time(self, seconds):
        until = self.now + seconds
        while (
            not self.outages.is_down and (wake_at := self.controller.wake_at) is not None and wake_at <= until
        ):
            self.now = max(self.now, wake_at)
            self.settle()
        self.now = until

    def fire(self, timers):
        due, process, callback = timers.pop(int(self.random() * len(timers)))
        self.pass_time(max(0, due - self.now))
        process.run_locked(callback)

    def rouse(self, worker):
        del self.sleepers[worker]
        worker.wake()

    def pause(self):
        """Start nothing new, and run until nothing moves but the long tasks."""
        for _ in range(MOST_EVENTS_TO_REST):
            self.events += 1
            if self.network.busy:
                self.network.deliver_one()
            elif lingering := next((worker for worker in self.sleepers if not worker.running), None):
                self.rouse(lingering)
            elif self.timers:
                self.fire(self.timers)
            else:
                return
        require(False, "leases go round and round behind long tasks")

    def rest(self):
        """Start nothing new, and run until nothing moves, even after five seconds."""
        limit, busy, waited = self.events + MOST_EVENTS_TO_REST, self.network.busy, False
        while self.events < limit:
            self.events += 1
            if busy:
                self.network.deliver_one()
            elif self.sleepers:
                self.rouse(next(iter(self.sleepers)))
                waited = False
            elif self.timers:
                self.fire(self.timers)
                waited = False
            elif self.deadlines:
                agent, worker = self.deadlines.pop()
                if agent.alive:
                    agent.reap(worker)
                waited = False
            elif waited and not self.controller.state.deferring:
                if not self.timeouts:
                    return
                self.fire(self.timeouts)
            else:
                self.pass_time(5)
                waited = not busy
        require(False, "the cluster never comes to rest")

    def callers(self):
        return [*self.drivers.values(), *self.workers.values()]

    def forget(self, client):
        self.drivers.pop(client.id, None)
        self.workers.pop(client.id, None)
        self.sleepers.pop(client, None)
        self.readers = {reader: None for reader in self.readers if reader.caller.alive}

    def lose(self, agent):
        if agent.alive:
            agent.vanish()
        self.submit(agent.spec.id, 0, messages.NodeLost("it vanished"))

    def _live(self, events):
        busy, deliver, act, pace = (
            self.network.busy,
            self.network.deliver_one,
            self.program.act,
            self.program.pace,
        )
        for _ in range(events):
            self.events += 1
            self.outages.maybe_act()
            self.devices.maybe_act()
            if self.timers and self.random() < 0.05:
                self.fire(self.timers)
            elif busy and self.random() > pace:
                deliver()
            else:
                act()
