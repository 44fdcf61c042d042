"""Objects that are lost with their nodes and made again: how agents and workers take part, and what holds."""

from types import SimpleNamespace

from aliquot._wire import queries
from aliquot._wire.payloads import FAILURE, blob_in, references_in
from tests.simulation.invocations import Invocation
from tests.simulation.violations import require


class Losses:
    def __init__(self, world):
        self.world = world
        self.reruns = set()  # The ids of the calls.

    @property
    def state(self):
        return self.world.controller.state

    def watch(self, caller):
        """Have each run for a lost object judged as the program's own calls are."""
        lineage = caller.client.lineage
        lineage.limit = (1 << 28, 1 << 28, 3 << 20, 4096)[self.world.seed % 4]
        submit = lineage._submit

        def submit_and_follow(call, sources):
            if call.id in lineage.reruns and call.id not in self.reruns:
                require(call.template.retries, "a task with no retries is run again")
                self.reruns.add(call.id)
                invocation = Invocation(
                    caller, SimpleNamespace(lane=call.lane, template=call.template), call.returns
                )
                invocation.retries = call.retries
            submit(call, sources)

        lineage._submit = submit_and_follow

    def gives_back(self, worker, call):
        """Whether a task finds an argument lost. References inside a second run's may be gone."""
        objects = self.state.objects
        blobs = [blob[0] for blob in map(blob_in, call.inputs) if blob]
        if call.id in self.reruns:
            call.carried = [id for id in call.carried if id in blobs]
        invocation = call.connection.caller.unfinished.get(call.id)
        keeps_order = worker.is_actor and (invocation is None or invocation.ordered_by)
        return not keeps_order and any(id in objects and not objects[id].locations for id in blobs)

    def is_large(self, call, chance):
        """Whether a result is a blob. A second run's has no references, which could lead back to it."""
        return (
            chance < 0.1
            or (chance > 0.3 and self.world.seed % 3 == 0)
            or (chance < 0.3 and call.id in self.reruns)
        )

    def read(self, caller):
        """As `get` does when it finds a large value lost."""
        stored = [ref for ref in caller.refs.values() if ref._done and blob_in(ref._payload)]
        if ref := self.world.program.pick(stored):
            holder = self.world.agents.get(blob_in(ref._payload)[1])
            if holder not in (None, caller.agent) and not holder.spec.head and self.world.random() < 0.5:
                self.world.lose(holder)
            caller.ask(queries.Recover(blob_in(ref._payload)[0]), lambda answer: self._check(ref, answer))

    def awaited(self):
        return {asker.reply for askers in self.state.remaking.values() for asker in askers}

    def at_rest(self):
        state = self.state
        for blob, record in state.objects.items():
            maker = self.world.drivers.get(record.origin[2]) or self.world.workers.get(record.origin[2])
            if maker and not record.locations and not record.is_remade:
                require(blob in state.remaking, f"the lost blob {blob} is not made again")
                recipes = maker.client.lineage.reruns.values()
                require(any(recipe.wanted for recipe in recipes), f"nothing runs for the lost blob {blob}")
        for caller in self.world.callers():
            self._check_lineage(caller.client.lineage)

    def _check(self, ref, answer):
        is_gone = answer[0] == FAILURE and "no longer exists" in answer[1][1]
        require(not is_gone, f"the blob of {ref} was freed under its reader")

    def _check_lineage(self, lineage):
        recipes = lineage._recipes.values()
        size = sum(each.task.size() for each in recipes) + sum(size for _, size in lineage._kept.values())
        require(size == lineage.size <= lineage.limit, f"the lineage takes {size}, and counts {lineage.size}")
        needed = {source for each in recipes for source, _ in each.sources.values()}
        for recipe in recipes:
            require(recipe.blobs or recipe in needed, "a recipe is kept for nothing")
            require(recipe.blobs <= self.state.objects.keys(), "a recipe is kept for a blob that was freed")
        used = {id for each in recipes for payload in each.task.payloads() for id in references_in(payload)}
        require(lineage._kept.keys() <= used, "an argument is kept for no recipe")
