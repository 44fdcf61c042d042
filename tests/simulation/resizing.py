"""Groups that gain and lose bundles: how programs do it, and what must then hold."""

import random

from aliquot._control.state.records import GroupState
from aliquot._wire import messages, queries
from tests.simulation.violations import require

MOST_BUNDLES = 6


class Resizing:
    """It draws its own random numbers, so the seeds that do not use it are left as they were."""

    def __init__(self, world, is_used):
        self.world, self.rng = world, random.Random(f"resizing {world.seed}")
        self.is_used = is_used
        self._places = {}

    @property
    def state(self):
        return self.world.controller.state

    def takes_a_turn(self):
        return self.is_used and bool(self.state.groups) and self.rng.random() < 0.06

    def act(self, caller):
        rng, program = self.rng, self.world.program
        spec = rng.choice(list(self.state.groups.values())).spec

        def publish(answer):
            if group := self.state.groups.get(spec.id):
                program.groups = [group.spec if each.id == spec.id else each for each in program.groups]

        if rng.random() < 0.5 and len(spec.bundles) < MOST_BUNDLES:
            kinds = [amounts for amounts in (*spec.bundles, *program._shapes) if amounts]
            added = tuple(rng.choices(kinds, k=rng.choice((1, 1, 2))))
            caller.ask(queries.AddBundles(spec.id, caller.new_id(), added, ()), publish)
        else:
            caller.ask(queries.RemoveBundles(spec.id, (rng.randrange(len(spec.bundles)),)), publish)

    def before(self, message):
        self._places = self._places_of(self._group_in(message))

    def after(self, message):
        if (group := self._group_in(message)) is None:
            return
        now = self._places_of(group)
        kept = {index: place for index, place in self._places.items() if group.spec.bundles[index]}
        require(now == kept, f"the bundles of {group.name} moved as it was resized")

    def settled(self):
        """The bundles of an inner group move if the outer one that held them is removed."""
        checker = self.world.checker
        inner = {id for id, group in checker.groups.items() if _is_in_a_shrunk_group(group)}
        if inner:
            checker.seen_places = {key: at for key, at in checker.seen_places.items() if key[0] not in inner}
            for actor, (worker, _, _) in checker.births.items():
                if checker.actors[actor][1] in inner:
                    checker.births[actor] = worker, "", ()

    def at_rest(self):
        for id, worker in self.state.workers.items():
            is_left = any(map(self.state.ledger.is_retired, worker.grants))
            require(not is_left, f"worker {id} runs on in a bundle that is gone")
        for group in self.state.groups.values():
            is_whole = sorted(self._places_of(group)) == group.indices
            require(is_whole == (group.state is GroupState.CREATED), f"{group.name} is in the wrong state")
            for user in group.inside.users:
                named = user.queue.needs.bundles if user.queue and user.queue.needs else ()
                is_hopeless = group.inside.number and not set(named) <= set(group.indices)
                require(not is_hopeless, f"{user.name} waits for a bundle that was removed")

    def _group_in(self, message):
        query = message.query if self.is_used and type(message) is messages.Ask else None
        is_resize = type(query) in (queries.AddBundles, queries.RemoveBundles)
        return self.state.groups.get(query.group) if is_resize else None

    def _places_of(self, group):
        ledger, number = self.state.ledger, group and group.inside.number
        return {
            index: (node, [held[:2] for held in ledger.devices(number, index)])
            for index in range(len(group.shapes) if number else 0)
            if (node := ledger.bundle_node(number, index)) >= 0
        }


def _is_in_a_shrunk_group(group):
    outer = group.pool.group
    return outer is not None and (not all(outer.spec.bundles) or _is_in_a_shrunk_group(outer))
