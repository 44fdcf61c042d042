"""Nodes that are drained: how agents take part, and what must then hold."""

from aliquot._wire import messages, queries
from tests.simulation.violations import require


class Drains:
    def __init__(self, world):
        self.world = world
        self._dismissed = set()

    def begin(self, caller):
        """As the autoscaler, the command or SIGTERM does."""
        pick = self.world.program.pick
        agent, seconds = pick(self.world.agents.values()), pick((None, 0.0, 2.0, 4.0))
        if seconds is not None and not agent.spec.head and self.world.random() < 0.5:
            agent.uplink(0, messages.Stopping(seconds))
        else:
            caller.ask(queries.Drain(agent.spec.id, seconds))

    def copy(self, agent, blob):
        sources = (other for other in self.world.agents.values() if blob in other.blobs)
        if any(sources) and self.world.random() < 0.9:
            agent.blobs.add(blob)
            agent.uplink(0, messages.BlobCopied(blob))
        else:
            agent.uplink(0, messages.BlobNotCopied(blob))

    def members(self):
        """The drivers and workers, but for those whose node has yet to hear that it was dismissed."""
        return [each for each in self.world.callers() if each.agent.spec.id not in self._dismissed]

    def settled(self, actions):
        """Return the actions without a drain's own evictions, which no priority explains."""
        state, others = self.world.controller.state, []
        nodes = {node.spec.id: node for node in (*state.lost_nodes, *state.draining) if node.drain_reason}
        self._let_bundles_move(nodes)
        for action in actions:
            node, client, message = action
            kind = type(message)
            if kind in (messages.StartWorker, messages.BeginLease):
                require(node not in nodes, f"{node} got new work while it was drained")
            elif kind is messages.Dismiss and node in nodes and nodes[node].death:
                self._dismissed.add(node)
                self._check_empty(nodes[node])
            if kind is messages.Preempt and node in nodes and client in state.workers:
                self._check_move(state.workers[client])
            else:
                others.append(action)
        return others

    def at_rest(self):
        for node in self.world.controller.state.draining:
            require(not node.drain_deadline, f"{node.spec.id} outlasts its deadline")
            is_calling = any(
                self.world.workers[id].unfinished for id in node.clients if id in self.world.workers
            )
            has_driver = node.clients.keys() & self.world.drivers.keys()
            require(is_calling or has_driver, f"{node.spec.id} stays with nothing to wait for")

    def _check_move(self, worker):
        actor = worker.actor
        require(actor and actor.spec.max_restarts, "a drain moves what may not run again")
        self.world.precedence.evictions[actor.spec.id] += 1

    def _check_empty(self, node):
        state = self.world.controller.state
        running = [id for id, (home, _) in self.world.checker.started.items() if home == node.spec.id]
        require(
            not (running and self.world.is_checked), f"{node.spec.id} was given up while {running} ran there"
        )
        is_overdue = node.drain_deadline and state.time_of_day > node.drain_deadline + 4
        lost = [id for id, record in state.objects.items() if node.spec.id in record.loss]
        require(is_overdue or not lost, f"{node.spec.id} was dismissed with the only copies of {lost}")

    def _let_bundles_move(self, nodes):
        checker = self.world.checker
        if nodes:
            checker.seen_places = {key: at for key, at in checker.seen_places.items() if at[0] not in nodes}
            for actor, (worker, node, _) in checker.births.items():
                if node in nodes:
                    checker.births[actor] = worker, "", ()
