"""What users and bad luck do, at random. Each seed leaves some of it out, and does more of the rest."""

from itertools import accumulate

from aliquot._core import WHOLE
from aliquot._wire import messages, queries
from aliquot._wire.payloads import PICKLED, failure_text
from aliquot._wire.specs import ActorSpec, GroupSpec, JobSpec, Needs, NodeSpec, TaskSpec
from tests.simulation.callers import Driver
from tests.simulation.machines import Agent, Worker
from tests.simulation.violations import require

CPUS = (0, 5000, WHOLE, WHOLE, WHOLE, 2 * WHOLE)
GPUS = (0, 0, 0, 2500, 3333, 5000, 5700, WHOLE, WHOLE, 2 * WHOLE)
STRATEGIES = ("PACK", "PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
MOST_NODES, MOST_DRIVERS, MOST_GROUPS, MOST_UNFINISHED = 4, 3, 4, 12

WEIGHTS = {
    "submit": 20, "finish_a_task": 20, "cancel_waiting": 2, "cancel_running": 2, "return_leases": 2,
    "create_actor": 6, "kill_actor": 3, "exit_actor": 1, "crash_actor": 4, "find_actor": 1,
    "create_group": 4, "fill_group": 2, "remove_group": 2,
    "share": 3, "pass_on": 4, "drop": 6, "fetch": 2, "copy_blob": 1, "look": 3,
    "kill_worker": 5, "run_short_of_memory": 1, "add_driver": 2, "end_driver": 0.4,
    "add_node": 1, "lose_node": 0.6, "drain_node": 0.4, "pass_time": 2,
}  # fmt: skip


class Program:
    def __init__(self, world):
        self.world, self.random = world, world.random
        rng = world.rng
        self.pace = rng.choice((0.05, 0.15, 0.3))
        self.mishap = rng.choice((0, 0.01, 0.05))
        self.nesting = rng.choice((0, 0.1, 0.3))
        self.long_tasks = rng.choice((0.1, 0.5, 0.9))
        self._actions = [getattr(self, name) for name in WEIGHTS]
        scaled = (weight * rng.choice((0.01, 1, 1, 3)) for weight in WEIGHTS.values())
        self._thresholds = list(accumulate(scaled))
        self._shapes = [self._amounts() for _ in range(rng.choice((2, 4, 8)))]
        self.groups = []  # The latest, whether or not they were removed since.

    def pick(self, options):
        options = options if isinstance(options, list | tuple) else list(options)
        return options[int(self.random() * len(options))] if options else None

    def act(self):
        callers = [*self.world.drivers.values()] * 3
        callers += [worker for worker in self.world.workers.values() if _runs_user_code(worker)]
        if not callers:
            return self.add_driver(None)
        self.world.rng.choices(self._actions, cum_weights=self._thresholds)[0](self.pick(callers))

    def begin(self):
        for _ in range(self.pick((1, 1, 2, 3))):
            self.add_node(None)

    def end_drivers(self):
        for driver in list(self.world.drivers.values()):
            self.end_driver(driver)

    def end_detached_work(self):
        state, janitor = self.world.controller.state, self._join(self.world.agents["head"])
        while state.groups or state.actors:
            known = len(state.groups) + len(state.actors)
            for actor in state.actors:
                janitor.send(messages.KillActor(actor, True))
            for group in state.groups:
                janitor.send(messages.RemoveGroup(group))
            self.world.rest()
            require(len(state.groups) + len(state.actors) < known, "detached work cannot be ended")
        janitor.agent.reap(janitor.id)
        self.world.rest()

    # Tasks.

    def submit(self, caller, most=6):
        if caller.unfinished >= MOST_UNFINISHED:
            most = 1
        needs = self._needs(spans=False)
        max_calls = int(self.random() < (0.5 if "GPU" in dict(needs.amounts) else 0.05))
        spec = TaskSpec(needs, b"", max_calls, self.random() < 0.8)
        if caller.lanes and self.random() < 0.4:
            spec = self.pick(caller.lanes)
        for _ in range(1 + int(self.random() * most)):
            lane = caller.submit(spec, self._promise(caller) if self.random() < 0.1 else 0)
        caller.pump(lane)
        if isinstance(caller, Worker) and (caller.has_gpu or self.random() < 0.8):
            caller.block()

    def finish_a_task(self, caller):
        if worker := self.pick(self.world.sleepers):
            self.world.rouse(worker)

    def cancel_waiting(self, caller):
        if lane := self.pick(caller.lanes.values()):
            while lane.queue and self.random() < 0.9:
                caller.finish(lane.queue.pop())
            caller.pump(lane)

    def cancel_running(self, caller):
        if self.random() < 0.2 and (id := self.pick(caller.holds)):
            caller.send(messages.Cancel(id, False, False))
        elif lease := self.pick(caller.leases):
            caller.send(self.pick((messages.TakeBack, messages.KillLease))(lease))

    def return_leases(self, caller):
        for lease in [lease for lease in caller.leases.values() if lease.open and not any(lease.calls)]:
            if not lease.lane.spec.max_calls:
                caller.give_back(lease)

    # Actors and groups.

    def create_actor(self, caller, needs=None):
        id, name = self.world.new_id(), self.pick(("", "", "", "a", "b"))
        inputs = tuple((0, ref) for ref in self._some_holds(caller))
        arguments, restarts = (PICKLED, b"", self._some_holds(caller)), self.pick((0, 1, 2, -1))
        spec = ActorSpec(
            id, f"Actor{id}", needs or self._needs(spans=True), b"", None, arguments, inputs, name, "",
            bool(name) and self.random() < 0.5, restarts, False, 1, {}, False, (),
        )  # fmt: skip

        def keep(answer):
            if answer[1]:
                caller.holds[id], caller.actors[id] = 1, 0

        caller.request(lambda reply: messages.CreateActor(reply, spec), keep)

    def kill_actor(self, caller):
        if actor := self.pick(caller.actors):
            caller.send(messages.KillActor(actor, self.random() < 0.6))

    def exit_actor(self, caller):
        if worker := self.pick(worker for worker in self.world.workers.values() if worker.is_constructed):
            worker.end_for_good("exit_actor() was called")

    def crash_actor(self, caller):
        placed = (
            worker for worker in self.world.workers.values() if worker.birth and worker.birth.grant.group
        )
        if worker := self.pick(placed):
            worker.agent.reap(worker.id)

    def find_actor(self, caller):
        def keep(answer):
            if answer[1]:
                caller.holds[answer[1][0]] += 1
                caller.watch(answer[1][0])

        caller.ask(queries.NamedActor(self.pick(("a", "b")), ""), keep)

    def create_group(self, caller):
        if len(self.world.controller.state.groups) >= MOST_GROUPS:
            return self.remove_group(caller)
        shapes = (*self._shapes, (("GPU", WHOLE),), (("GPU", 5700),))
        kinds = [self.pick(shapes) or (("CPU", WHOLE),) for _ in range(self.pick((1, 1, 2)))]
        bundles = tuple(self.pick(kinds) for _ in range(self.pick((1, 2, 2, 3))))
        selectors = tuple(self._selector() for _ in bundles) if self.random() < 0.1 else ()
        id, name = self.world.new_id(), self.pick(("", "", "g"))
        spec = GroupSpec(id, bundles, self.pick(STRATEGIES), selectors, name, self.random() < 0.15)

        def publish(answer):
            if answer[1]:
                self.groups = [*self.groups[-MOST_GROUPS:], spec]
                caller.ask(queries.GroupReady(id))

        caller.request(lambda reply: messages.CreateGroup(reply, spec), publish)

    def fill_group(self, caller):
        placed = [group.spec for group in self.world.controller.state.groups.values() if group.inside.number]
        if group := self.pick(placed):
            for amounts in group.bundles:
                self.create_actor(caller, Needs(amounts, group=group.id))

    def remove_group(self, caller):
        if group := self.pick(self.world.controller.state.groups):
            caller.send(messages.RemoveGroup(group))

    # Objects.

    def share(self, caller):
        id, contained = self.world.new_id(), self._some_holds(caller)
        caller.holds[id] = 1
        if self.random() < 0.5:
            caller.send(messages.Share(id, True, (PICKLED, b"", contained)))
        else:
            caller.agent.blobs.add(id)
            caller.request(lambda reply: messages.Seal(reply, id, 1))

    def pass_on(self, caller):
        """As a worker returns references: the receiver counts on them once the controller does."""
        receiver, ids = self.pick(self.world.callers()), self._some_holds(caller)

        def hand_over():
            receiver.holds.update(ids)
            for id in ids:
                if id in self.world.checker.actors:
                    receiver.watch(id)

        if receiver.id in self.world.controller.state.clients:
            self.world.checker.on_hold[caller.id, receiver.id, ids] = hand_over
            caller.send(messages.Hold(ids, receiver.id))

    def drop(self, caller):
        if (id := self.pick(caller.holds)) and id not in caller.expected:
            caller.send(messages.Drop(((id, caller.holds.pop(id)),)))

    def fetch(self, caller):
        def check(payload):
            lost = (
                type(payload) is tuple
                and payload[0] != PICKLED
                and "no longer exists" in failure_text(payload)
            )
            require(not lost, f"object {id} was lost while client {caller.id} held it")

        if (id := self.pick(caller.holds)) and id not in caller.expected:
            caller.expected[id] = check
            caller.send(messages.Fetch((id,)))

    def copy_blob(self, caller):
        blob = self.pick(sorted(self.pick(self.world.agents.values()).blobs))
        if blob in self.world.checker.sealed and blob not in caller.agent.blobs:
            caller.agent.blobs.add(blob)
            caller.agent.uplink(0, messages.BlobCopied(blob))

    def look(self, caller):
        group, actor = self.pick(self.groups), self.pick(caller.actors) or 0
        caller.ask(self.pick((
            queries.Nodes(), queries.Demand(), queries.DescribeActor(actor), queries.Status({}),
            queries.Identify(actor, {}), queries.ObjectRows(10), queries.CallHistory(),
            queries.ActorRows(False), queries.GroupRows(False), queries.GroupTable(group.id if group else 0),
            queries.RequestResources(((("CPU", WHOLE),),), ((),), False),
        )))  # fmt: skip

    # Processes and machines.

    def kill_worker(self, caller):
        if worker := self.pick(self.world.workers.values()):
            worker.agent.reap(worker.id)

    def run_short_of_memory(self, caller):
        caller.agent.uplink(0, messages.MemoryShort(96, 100))

    def add_driver(self, caller):
        if len(self.world.drivers) < MOST_DRIVERS:
            driver = self._join(self.pick(self.world.agents.values()))
            if self.groups and self.random() < 0.6:
                driver.ask(queries.Enter(self.groups[-1].id))
                if self.random() < 0.5:
                    self.create_group(driver)

    def end_driver(self, caller):
        driver = caller.driver
        if driver.alive and self.random() < 0.5:
            driver.ask(queries.Leave(), lambda answer: driver.agent.reap(driver.id))
        elif driver.alive:
            driver.agent.reap(driver.id)

    def add_node(self, caller):
        world = self.world
        if len(world.agents) >= MOST_NODES:
            return
        id, gpus = f"node{world.new_id()}" if world.agents else "head", self.pick((0, 1, 2, 2, 4))
        amounts = {
            "CPU": self.pick((0, 1, 2, 2, 4, 4)) * WHOLE,
            "GPU": gpus * WHOLE,
            "disk": self.pick((0, WHOLE)),
        }
        devices = tuple((str(device), None, None) for device in range(gpus))
        amounts = {name: units for name, units in amounts.items() if units}
        spec = NodeSpec(id, id, id, id, amounts, {"zone": self.pick(("x", "y"))}, devices, id == "head")
        world.agents[id] = Agent(world, spec)
        world.submit(id, 0, messages.NodeJoined(spec))

    def lose_node(self, caller):
        if agent := self.pick(list(self.world.agents.values())[1:]):
            self.world.lose(agent)

    def drain_node(self, caller):
        caller.ask(queries.Drain(self.pick(self.world.agents)))

    def pass_time(self, caller):
        self.world.pass_time(self.random() * 3)

    def _join(self, agent):
        driver = Driver(self.world, agent)
        agent.clients[driver.id] = self.world.drivers[driver.id] = driver
        self.world.drivers_by_namespace[str(driver.id)] = driver
        driver.send(messages.Join(JobSpec(str(driver.id), "", {}, (), "", (), b"", True, ""), ""))
        return driver

    def _promise(self, caller):
        id = self.world.new_id()
        caller.holds[id] = 1
        caller.send(messages.Share(id, False, None))
        return id

    def _some_holds(self, caller):
        return (self.pick(caller.holds),) if caller.holds and self.random() < 0.5 else ()

    def _amounts(self):
        amounts = ("CPU", self.pick(CPUS)), ("GPU", self.pick(GPUS)), ("disk", 5000 * (self.random() < 0.1))
        return tuple((name, units) for name, units in amounts if units)

    def _selector(self):
        return self.pick(((), (("zone", "x"),)))

    def _needs(self, spans):
        if self.groups and self.random() < 0.45:
            return self._needs_in(self.pick(self.groups), spans)
        amounts, chance = self.pick(self._shapes), self.random()
        if chance < 0.08:
            return Needs(amounts, node=self.pick(self.world.agents), soft=chance < 0.04)
        selector = self._selector() if chance < 0.16 else ()
        return Needs(amounts, selector=selector, spread=chance > 0.9, on_cpu_node=spans and not amounts)

    def _needs_in(self, group, spans):
        """Only what a bundle could hold, since the API refuses the rest."""
        index, halve = int(self.random() * len(group.bundles)), self.random() < 0.5
        part = {name: units // 2 if halve else units for name, units in group.bundles[index]}
        twins = tuple(i for i, bundle in enumerate(group.bundles) if bundle == group.bundles[index])
        bundles = twins if spans and self.random() < 0.3 else self.pick(((), (index,)))
        default_cpu = "CPU" not in part and len(bundles) < 2 and self.random() < 0.5
        if default_cpu:
            part["CPU"] = WHOLE
        amounts = tuple(sorted((name, units * max(len(bundles), 1)) for name, units in part.items()))
        return Needs(amounts, default_cpu, group.id, bundles)


def _runs_user_code(worker):
    return (worker.is_constructed or worker.running) and not worker.retiring and not worker.blocked
