"""What users and bad luck do, at random. Each seed leaves some of it out, and does more of the rest."""

from itertools import accumulate

from aliquot._core import GPU_MEMORY, WHOLE
from aliquot._wire import messages, queries
from aliquot._wire.calls import EVERYTHING, STREAMING, CallSpec
from aliquot._wire.payloads import failure, references_in
from aliquot._wire.specs import ActorSpec, GroupSpec, JobSpec, Needs, NodeSpec, TaskSpec
from tests.simulation.callers import Driver, payload_of
from tests.simulation.invocations import Reader
from tests.simulation.machines import Agent
from tests.simulation.violations import require
from tests.simulation.workers import Worker

CPUS = (0, 5000, WHOLE, WHOLE, WHOLE, 2 * WHOLE)
GPUS = (0, 0, 0, 2500, 3333, 5000, 5700, WHOLE, WHOLE, 2 * WHOLE)
STRATEGIES = ("PACK", "PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
MOST_NODES, MOST_DRIVERS, MOST_GROUPS, MOST_UNFINISHED = 4, 3, 4, 12

WEIGHTS = {
    "submit": 20, "finish_a_task": 20, "cancel": 4, "return_leases": 2,
    "create_actor": 6, "call_actor": 15, "kill_actor": 3, "exit_actor": 1, "crash_actor": 4, "find_actor": 1,
    "create_group": 4, "fill_group": 2, "remove_group": 2,
    "put": 3, "open_value": 3, "drop": 6, "fetch": 2, "copy_blob": 1, "look": 3,
    "kill_worker": 4, "interrupt_calls": 4,
    "run_short_of_memory": 1, "add_driver": 2, "end_driver": 0.4,
    "add_node": 1, "lose_node": 0.6, "drain_node": 0.4, "pass_time": 2,
}  # fmt: skip


class Program:
    def __init__(self, world, actions=None):
        self.world, self.random = world, world.random
        rng = world.rng
        self.pace = rng.choice((0.05, 0.15, 0.3))
        self.mishap = rng.choice((0, 0.01, 0.05))
        self.nesting = rng.choice((0, 0.1, 0.3))
        self.long_tasks = rng.choice((0.1, 0.5, 0.9))
        self._actions = [getattr(self, name) for name in actions or WEIGHTS]
        scaled = (weight * rng.choice((0.01, 1, 1, 3)) for weight in WEIGHTS.values())
        self._thresholds = list(accumulate([1] * len(actions) if actions else scaled))
        self._shapes = [self._amounts() for _ in range(rng.choice((2, 4, 8)))]
        self.groups = []  # The latest, whether or not they were removed since.

    def pick(self, options):
        options = options if isinstance(options, list | tuple) else list(options)
        return options[int(self.random() * len(options))] if options else None

    def act(self):
        callers = [driver for driver in self.world.drivers.values() if driver.client] * 3
        callers += [worker for worker in self.world.workers.values() if _runs_user_code(worker)]
        if not callers:
            return self.add_driver(None)
        caller = self.pick(callers)
        if self.world.resizing.takes_a_turn():
            return caller.run(self.world.resizing.act, caller)
        caller.run(self.world.rng.choices(self._actions, cum_weights=self._thresholds)[0], caller)

    def begin(self):
        for _ in range(self.pick((1, 1, 2, 3)) + self.world.more_nodes):
            self.add_node(None)

    def drop_everything(self):
        for caller in self.world.callers():
            caller.refs.clear()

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
        needs, routes = self.world.precedence.ranked(self._needs(spans=False)), caller.client.routes
        max_calls = int(self.random() < (0.5 if "GPU" in dict(needs.amounts) else 0.05))
        spec = TaskSpec(needs, b"", max_calls, self.random() < 0.8)
        if self.random() < 0.4:
            spec = self.pick(each for each in routes.task_lanes if not each.needs.near) or spec
        lane = routes.task_lane(spec)
        call_spec = self._call_spec(f"task{lane.number}")._replace(max_calls=spec.max_calls)
        self._call(caller, caller.invoker(lane, call_spec, 2 * spec.retriable), most)

    def hand_on(self, caller, stream, position, length):
        """Pass a stream to an actor, which reads the rest of it."""

        def call():
            invocation, _ = caller.invoke(self._method(caller, handle, CallSpec("relay")), refs)
            invocation.stream_argument = position, length

        if _is_a_program(caller) and (handle := self._some_handle(caller)):
            refs = list(stream.__reduce__()[1])
            caller.share(refs, call)

    def finish_a_task(self, caller):
        if worker := self.pick(self.world.sleepers):
            self.world.rouse(worker)

    def cancel(self, caller):
        references = caller.client.references
        if self.random() < 0.2 and (ref := self.pick(caller.refs.values())):
            references.cancel(ref, False, False)
        while self.random() < 0.7 and (invocation := self.pick(caller.unfinished.values())):
            call = invocation.call
            with caller.lock:
                call.lane.cancel(call, call.lane.can_force and self.random() < 0.3, False)

    def return_leases(self, caller):
        caller.report_exactly()

    # Actors and groups.

    def create_actor(self, caller, needs=None):
        client, name = caller.client, self.pick(("", "", "", "a", "b"))
        handle, inputs, carried = client.references.new(), self.some_refs(caller), self.some_refs(caller)
        for ref in (*inputs, *carried):
            client.references.share(ref)
        id, needs = handle._id, self.world.precedence.ranked(needs or self._needs(spans=True))
        spec = ActorSpec(
            id, f"Actor{id}", needs, b"", None, payload_of(carried),
            tuple((0, ref._id) for ref in inputs), name, "", bool(name) and self.random() < 0.5,
            self.pick((0, 1, 2, -1)), False, 1, {}, False, (),
        )  # fmt: skip

        def keep(answer):
            if answer[1]:
                caller.keep(handle)
            else:
                client.routes.actor_lanes.pop(spec.id, None)

        with caller.lock:
            client.references.note_held(handle)
            client.routes.actor_lane(spec.id, _is_ordered(spec.id), -1, watch=False)
            caller.request(lambda reply: messages.CreateActor(reply, spec), keep)

    def call_actor(self, caller):
        if handle := self._some_handle(caller):
            self._call(caller, self._method(caller, handle, self._call_spec("method")), most=6)

    def kill_actor(self, caller):
        if handle := self._some_handle(caller):
            with caller.lock:
                death = failure("ActorDiedError", "It was killed.") if self.random() < 0.6 else None
                caller.client.routes.kill_actor(handle._id, death)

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
                with caller.lock:
                    caller.keep(caller.client.references.inherit(answer[1][0]))

        caller.ask(queries.NamedActor(self.pick(("a", "b")), ""), keep)

    def create_group(self, caller):
        if len(self.world.controller.state.groups) >= MOST_GROUPS:
            return self.remove_group(caller)
        shapes = (*self._shapes, (("GPU", WHOLE),), (("GPU", 5700),))
        kinds = [self.pick(shapes) or (("CPU", WHOLE),) for _ in range(self.pick((1, 1, 2)))]
        count = self.pick((1, 2, 2, 3)) * (1 + self.world.more_nodes // 5)  # A few groups fill any cluster.
        bundles = tuple(self.pick(kinds) for _ in range(count))
        selectors = tuple(self._selector() for _ in bundles) if self.random() < 0.1 else ()
        id, name = caller.new_id(), self.pick(("", "", "g"))
        spec = GroupSpec(id, bundles, self.pick(STRATEGIES), selectors, name, self.random() < 0.15)
        spec = self.world.precedence.ranked(spec)

        def publish(answer):
            if answer[1]:
                self.groups = [*self.groups[-MOST_GROUPS:], spec]
                caller.ask(queries.GroupReady(id))

        caller.request(lambda reply: messages.CreateGroup(reply, spec), publish)

    def fill_group(self, caller):
        placed = [group.spec for group in self.world.controller.state.groups.values() if group.inside.number]
        if group := self.pick(placed):
            for amounts in group.bundles[:MOST_UNFINISHED]:
                self.create_actor(caller, Needs(amounts, group=group.id))

    def remove_group(self, caller):
        if group := self.pick(self.world.controller.state.groups):
            with caller.lock:
                caller.client.routes.remove_group(group)

    # Objects.

    def put(self, caller):
        if self.random() < 0.5:
            return caller.keep(self.seal(caller))
        ref, contained = caller.client.references.new(), self.some_refs(caller)
        for each in contained:
            caller.client.references.share(each)
        ref._contained = contained
        ref._resolve(payload_of(contained))
        caller.keep(ref)

    def seal(self, caller):
        blob = caller.client.references.new()
        caller.agent.blobs.add(blob._id)
        with caller.lock:
            caller.client.references.note_held(blob)
            caller.request(lambda reply: messages.Seal(reply, blob._id, 1))
        return blob

    def open_value(self, caller):
        """As `get` of a value with references inside."""
        if (ref := self.pick(caller.refs.values())) and ref._done:
            for id in references_in(ref._payload):
                caller.keep(caller.client.references.adopt(id))

    def drop(self, caller):
        caller.refs.pop(self.pick(caller.refs), None)

    def fetch(self, caller):
        caller.client.references.fetch(self._some_values(caller))
        self.world.losses.read(caller)

    def some_refs(self, caller):
        return [self.pick(caller.refs.values())] if caller.refs and self.random() < 0.5 else []

    def copy_blob(self, caller):
        blob = self.pick(sorted(self.pick(self.world.agents.values()).blobs))
        if blob in self.world.checker.sealed and blob not in caller.agent.blobs:
            caller.agent.blobs.add(blob)
            caller.agent.uplink(0, messages.BlobCopied(blob))

    def look(self, caller):
        group, actor = self.pick(self.groups), self.pick(caller.client.routes.actor_lanes) or 0
        caller.ask(self.pick((
            queries.Nodes(), queries.Demand(), queries.DescribeActor(actor), queries.Status({}),
            queries.Identify(actor, {}), queries.ObjectRows(10), queries.CallHistory(),
            queries.ActorRows(False), queries.GroupRows(False), queries.GroupTable(group.id if group else 0),
            queries.RequestResources(((("CPU", WHOLE),),), ((),), False),
        )))  # fmt: skip

    # Processes and machines.

    def interrupt_calls(self, caller):
        """Kill a worker that is in a stream, or has calls lined up."""
        workers = self.world.workers.values()
        busy = (
            each for each in workers if len(each.ready) > 1 or (each.invocation and each.invocation.items)
        )
        if worker := self.pick(busy):
            worker.agent.reap(worker.id)

    def kill_worker(self, caller):
        if worker := self.pick(self.world.workers.values()):
            worker.agent.reap(worker.id)

    def run_short_of_memory(self, caller):
        caller.agent.uplink(0, messages.MemoryShort(96, 100))

    def add_driver(self, caller):
        if len(self.world.drivers) < MOST_DRIVERS:
            driver = self._join(self.pick(self.world.agents.values()))
            if self.groups and self.random() < 0.6:
                driver.first_steps.append(lambda: driver.ask(queries.Enter(self.groups[-1].id)))
                if self.random() < 0.5:
                    driver.first_steps.append(lambda: self.create_group(driver))

    def end_driver(self, caller):
        driver = caller.driver
        if driver.alive and driver.client and self.random() < 0.5:
            driver.ask(queries.Leave(), lambda answer: driver.agent.reap(driver.id))
        elif driver.alive:
            driver.agent.reap(driver.id)

    def add_node(self, caller):
        world = self.world
        if len(world.agents) >= MOST_NODES + world.more_nodes or world.outages.is_down:
            return
        id, gpus = f"node{world.new_id()}" if world.agents else "head", self.pick((0, 1, 2, 2, 4))
        amounts = {
            "CPU": self.pick((0, 1, 2, 2, 4, 4)) * WHOLE,
            "GPU": gpus * WHOLE,
            "disk": self.pick((0, WHOLE)),
        }
        devices = world.devices.described(gpus)
        amounts = {name: units for name, units in amounts.items() if units}
        spec = NodeSpec(id, id, id, id, amounts, {"zone": self.pick(("x", "y"))}, devices, id == "head")
        world.agents[id] = Agent(world, spec)
        world.submit(id, 0, messages.NodeJoined(spec))
        if world.outages.is_used and spec.head:
            world.settle()  # Or a restart could forget it.

    def lose_node(self, caller):
        if agent := self.pick(list(self.world.agents.values())[1:]):
            self.world.lose(agent)

    def drain_node(self, caller):
        self.world.drains.begin(caller)

    def pass_time(self, caller):
        self.world.pass_time(self.random() * 3)

    def _join(self, agent):
        driver = Driver(self.world, agent)
        agent.clients[driver.id] = self.world.drivers[driver.id] = driver
        self.world.drivers_by_namespace[str(driver.id)] = driver
        driver.send(messages.Join(JobSpec(str(driver.id), "", {}, (), "", (), b"", True, ""), ""))
        return driver

    def _call_spec(self, name):
        returns = self.pick((1, 1, 1, 1, 2, STREAMING))
        spec = CallSpec(name, num_returns=returns, stream_ahead=self.pick((EVERYTHING, EVERYTHING, 1)))
        return self.world.precedence.timed(spec)

    def _method(self, caller, handle, spec):
        lane = caller.client.routes.actor_lane(handle._id, _is_ordered(handle._id), -1)
        return caller.invoker(lane, spec, self.pick((0, 2)), (handle,))

    def _call(self, caller, invoker, most):
        """A burst of calls. Only a driver waits for its arguments to be shared, and so passes nested ones."""
        carried = self.some_refs(caller) if caller.driver is caller and self.random() < 0.4 else []

        def call():
            for _ in range(1 if len(caller.unfinished) >= MOST_UNFINISHED else 1 + int(self.random() * most)):
                inputs = self._some_values(caller) if self.random() < 0.3 else []
                invocation, result = caller.invoke(invoker, *inputs, carried or None)
                if invoker.template.spec.num_returns == STREAMING:
                    Reader(caller, result, 0, invocation.items)
                elif self.random() < 0.3:
                    caller.keep(result[0] if type(result) is list else result)
            if isinstance(caller, Worker) and (caller.has_gpu or self.random() < 0.8):
                caller.block()

        caller.share(carried, call)

    def _some_values(self, caller):
        known = self.world.checker.actors
        return [ref for ref in self.some_refs(caller) if ref._id not in known]

    def _some_handle(self, caller):
        handles = [ref for id, ref in caller.refs.items() if id in self.world.checker.actors]
        actors = self.world.controller.state.actors
        running = [ref for ref in handles if ref._id in actors and actors[ref._id].worker]
        return self.pick(running if running and self.random() < 0.7 else handles)

    def _amounts(self):
        amounts = ("CPU", self.pick(CPUS)), ("GPU", self.pick(GPUS)), ("disk", 5000 * (self.random() < 0.1))
        return self.world.devices.perhaps_in_bytes(tuple((name, units) for name, units in amounts if units))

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
        if GPU_MEMORY in part:  # Such a request is of one device.
            part["GPU"], spans = 1, False
        twins = tuple(i for i, bundle in enumerate(group.bundles) if bundle == group.bundles[index])[:3]
        bundles = twins if spans and self.random() < 0.3 else self.pick(((), (index,)))
        default_cpu = "CPU" not in part and len(bundles) < 2 and self.random() < 0.5
        if default_cpu:
            part["CPU"] = WHOLE
        amounts = tuple(sorted((name, units * max(len(bundles), 1)) for name, units in part.items()))
        return Needs(amounts, default_cpu, group.id, bundles)


def _is_ordered(actor):
    return actor % 4 > 0


def _is_a_program(caller):
    """Whether it may make a call at any time, and need not wait for it."""
    return caller.driver is caller or (caller.is_constructed and not caller.retiring)


def _runs_user_code(worker):
    return (worker.is_constructed or worker.running) and not worker.retiring and not worker.blocked
