"""Keeps its own account from the messages alone, and holds the controller and the ledger to it."""

from collections import defaultdict
from dataclasses import dataclass

from aliquot._control.restart.rows import group_of
from aliquot._control.work.workers import describe_grant
from aliquot._core import CLUSTER, GPU_MEMORY, WHOLE
from aliquot._wire import messages
from aliquot._wire.specs import Needs
from tests.simulation.violations import require


@dataclass(eq=False, slots=True)
class Holding:
    """What a worker was told that it holds."""

    node: str
    group: int
    grant: object
    lease: int = 0
    caller: int = 0
    cpus_lent: bool = False


class Checker:
    def __init__(self, world):
        self.world = world
        self.nodes = {}
        self.started = {}  # Worker: its node, and the devices that it sees.
        self.holdings = {}  # By worker. With a GPU, until the news that its tree is gone.
        self.leases = {}  # The worker of each.
        self.lanes, self.actors = {}, {}  # What was asked for, with the group that is to be charged.
        self.births = {}  # Actor: its latest worker, and that worker's place.
        self.groups = {}  # The controller's records, until they are removed and given back.
        self.seen_places = {}  # Bundles that an indexed grant has revealed.
        self.sealed = set()
        self.lanes_named = defaultdict(set)
        self._fresh = []

    @property
    def state(self):
        return self.world.controller.state

    def note(self, message):
        """A message that reaches an agent may reach the controller only in a report."""
        if self.world.outages.is_used and type(message) is messages.CreateActor:
            self.actors.setdefault(message.spec.id, (message.spec.needs, message.spec.needs.group))
        elif self.world.outages.is_used and type(message) is messages.Want:
            self.lanes_named[message.name].add(message.lane)

    def take_over(self):
        """Begin the account again from a new head's state. `outages` holds that to what the nodes run."""
        state, ledger = self.state, self.state.ledger
        self.nodes = {id: node.spec for id, node in state.nodes.items()}
        self.groups = {
            group.spec.id: group
            for group in state.find_groups(0)
            if not group.inside.removed or group.inside.number is not None
        }
        self.started, self.holdings, self.leases, self.births, self._fresh = {}, {}, {}, {}, []
        self.seen_places = {key: at for key, at in self.seen_places.items() if at[0] in state.nodes}
        self.sealed.update(id for id, record in state.objects.items() if record.size)
        for id, actor in state.actors.items():
            self.actors[id] = actor.spec.needs, group_of(actor.pool)
        for client in state.clients.values():
            self.lanes |= {
                number: (lane.spec.needs, group_of(lane.pool)) for number, lane in client.lanes.items()
            }
        for id, worker in state.workers.items():
            devices = sorted({device for grant in worker.grants for device, _ in ledger.grant_devices(grant)})
            self.started[id] = worker.node.spec.id, tuple(devices)
            if worker.pool is None:
                continue
            lease = worker.lease
            needs = worker.actor.spec.needs if worker.actor else lease.lane.spec.needs if lease else Needs(())
            if worker.actor is None and lease is None and devices and worker.key:
                needs = Needs(*worker.key[1][0])
            grant = describe_grant(state, needs, worker.grants)
            holding = self.holdings[id] = Holding(worker.node.spec.id, group_of(worker.pool), grant)
            holding.cpus_lent = self._is_lent(worker)
            if lease is not None:
                holding.lease, holding.caller, self.leases[lease.id] = lease.id, lease.lane.client.id, id

    def _is_lent(self, worker):
        ledger, grant = self.state.ledger, worker.grants[0]
        if worker.actor or worker.lease or not worker.ending:
            return not worker.actor and (worker.blocked or worker.idle_since is not None)
        member = worker.node.number if worker.pool.group is None else ledger.grant_bundle(grant)
        before = ledger.free(worker.pool.number, member)
        ledger.lend(grant)  # Only the ledger knows whether it was idle when it was told to end.
        if is_new := ledger.free(worker.pool.number, member) != before:
            ledger.reclaim(grant)
        return not is_new

    def before(self, node, client, message):
        kind = type(message)
        if kind is messages.NodeJoined:
            self.nodes[node] = message.spec
        elif kind is messages.NodeLost:
            self._forget_node(node)
        elif kind is messages.WorkerExited:
            self._forget_worker(message.worker)
        elif node not in self.state.nodes or client not in self.state.clients:
            pass
        elif kind is messages.LeaseDone or kind is messages.ReturnLease:
            self._end_lease(message.lease, kind is messages.LeaseDone and message.spent)
        elif kind is messages.Blocked and message.lease in self.leases:
            self.holdings[client].cpus_lent = message.blocked
        elif kind is messages.OpenLane:
            self.lanes[message.lane] = message.spec.needs, self._group_for(client, message.spec.needs)
        elif kind is messages.CreateActor:
            self.actors[message.spec.id] = message.spec.needs, self._group_for(client, message.spec.needs)
        elif kind is messages.Seal:
            self.sealed.add(message.blob)
        elif kind is messages.Want:
            self.lanes_named[message.name].add(message.lane)

    def after(self, node, client, message):
        if type(message) is messages.CreateGroup and message.spec.id in self.state.groups:
            self.groups[message.spec.id] = self.state.groups[message.spec.id]

    def settled(self, actions):
        offered = {}
        for node, client, message in actions:
            kind = type(message)
            if kind is messages.StartWorker:
                self.started[message.worker] = node, message.visible_gpus
            elif kind is messages.BeginLease:
                offered[message.lease] = message.grant
            elif kind is messages.Leased:
                self.leases[message.lease] = message.worker
                holding = self._granted(message.worker, offered[message.lease], *self.lanes[message.lane])
                holding.lease, holding.caller = message.lease, client
            elif kind is messages.BecomeActor:
                self._born(client, message)
            elif kind is messages.Dismiss and node not in self.state.nodes:
                self._forget_node(node)
        self._recount()

    def _group_for(self, client, needs):
        within = self.state.clients[client].job.pool.group
        return needs.group or (within.spec.id if within else 0)

    def _granted(self, worker, grant, needs, group):
        node, visible = self.started[worker]
        spec = self.nodes[node]
        asked = self.world.devices.check_grant(spec, grant, dict(needs.amounts))
        if needs.default_cpu and "CPU" not in grant.amounts:
            del asked["CPU"]
        require(grant.amounts == asked, f"worker {worker} got {grant.amounts} for {asked}")
        require(sum(share for _, share in grant.gpus) == asked.get("GPU", 0), "the devices do not add up")
        require(visible == tuple(device for device, _ in grant.gpus), f"worker {worker} sees other devices")
        require(needs.soft or needs.node in ("", node), "work left the node that it is bound to")
        require(dict(needs.selector).items() <= spec.labels.items(), "work is on a node with other labels")
        if earlier := self.holdings.get(worker):
            require(not earlier.lease and earlier.grant == grant, f"worker {worker} has two grants")
        holding = self.holdings[worker] = Holding(node, group, grant)
        self._fresh.append(worker)
        if group:
            self._check_bundles(worker, holding, needs.bundles)
        for device in visible:
            shares = (
                dict(each.grant.gpus).get(device, 0) for each in self.holdings.values() if each.node == node
            )
            require(sum(shares) <= WHOLE, f"GPU {device} of {node} is granted past 1")
        return holding

    def _check_bundles(self, worker, holding, asked):
        ledger, group = self.state.ledger, self.groups[holding.group]
        require(not group.inside.removed, "work began in a group that was removed")
        charged = tuple(map(ledger.grant_bundle, self.state.workers[worker].grants))
        require(asked in ((), charged), f"work for the bundles {asked} is in {charged}")
        owned = set()
        for index in charged:
            devices = [device for device, _, _ in ledger.devices(group.inside.number, index)]
            owned.update(devices)
            if asked and not (self.world.outages.restarts and self.world.precedence.is_used):
                place = self.seen_places.setdefault((holding.group, index), (holding.node, devices))
                require(place == (holding.node, devices), f"bundle {index} moved after it was seen")
        require(owned >= dict(holding.grant.gpus).keys(), "work is on a device that its bundle lacks")

    def _born(self, worker, birth):
        spec, (needs, group) = birth.spec, self.actors[birth.spec.id]
        holding = self._granted(worker, birth.grant, needs, group)
        last_worker, last_node, last_devices = self.births.get(spec.id, (0, "", ()))
        require(last_worker not in self.started, "an actor has two processes")
        restarts = birth.restarts - self.world.precedence.evictions[spec.id]
        if self.world.outages.restarts:  # The evictions are no longer counted.
            restarts = self.state.workers[worker].actor.restarts
            last_node = "" if self.world.precedence.is_used else last_node
        require(spec.max_restarts < 0 or restarts <= spec.max_restarts, "an actor restarted too often")
        devices = self._bundle_devices(worker, group) if needs.group else ()
        if needs.group and last_node in self.nodes:
            require((last_node, last_devices) == (holding.node, devices), "a restart left the actor's bundle")
        self.births[spec.id] = worker, holding.node, devices

    def _bundle_devices(self, worker, group):
        ledger, number = self.state.ledger, self.groups[group].inside.number
        bundles = map(ledger.grant_bundle, self.state.workers[worker].grants)
        return [device for index in bundles for device, _, _ in ledger.devices(number, index)]

    def _end_lease(self, lease, spent):
        if (worker := self.leases.pop(lease, None)) is None:
            return
        holding = self.holdings[worker]
        holding.lease = 0
        if not holding.grant.gpus:
            del self.holdings[worker]
        elif not spent and not self.state.workers[worker].ending:
            holding.cpus_lent = True

    def _forget_worker(self, worker):
        self.started.pop(worker, None)
        if holding := self.holdings.pop(worker, None):
            self.leases.pop(holding.lease, None)

    def _forget_node(self, node):
        self.nodes.pop(node, None)
        for worker in [worker for worker, (home, _) in self.started.items() if home == node]:
            self._forget_worker(worker)
        self.seen_places = {bundle: place for bundle, place in self.seen_places.items() if place[0] != node}

    def _recount(self):
        """On each node, in the cluster and in each group: what it owns, less what is out, is what is free."""
        left, free = defaultdict(int), defaultdict(int)  # By group, node, and a name or a device.
        for node in self.state.nodes.values():
            amounts = self.nodes[node.spec.id].amounts
            for device in range(amounts.get("GPU", 0) // WHOLE):
                left[0, node.spec.id, device] = WHOLE * (device not in node.failed_devices)
            for name, units in amounts.items():
                left[0, node.spec.id, name] = units - (name == "GPU") * WHOLE * len(node.failed_devices)
            self._add_free(free, 0, node.spec.id, CLUSTER, node.number)
        for id, group in list(self.groups.items()):
            if group.inside.number is not None:
                self._count_group(id, group, left, free)
            elif group.inside.removed:
                del self.groups[id]
        in_flux = set()  # The nodes with a bundle that has left its group, and is not yet empty.
        for id, holding in self.holdings.items():
            worker = self.state.workers[id]
            in_flux.update(holding.node for grant in worker.grants if self.state.ledger.is_retired(grant))
            shares = [share for share in holding.grant.gpus if share[0] not in worker.node.failed_devices]
            amounts = holding.grant.amounts | {"GPU": sum(units for _, units in shares)}
            for name, units in (*amounts.items(), *shares):
                if name != "CPU" or not holding.cpus_lent:
                    left[holding.group, holding.node, name] -= units
        for key, units in left.items():
            if units != free[key] and key[1] not in in_flux:
                # A debt shows as nothing free, and in a group one bundle's can hide.
                in_debt = key[2] == "CPU" and units < free[key] and (key[0] or not free[key])
                require(in_debt, f"{key} should have {units} free, but the ledger has {free[key]}")
        while self._fresh:
            holding = self.holdings[self._fresh.pop()]
            if "CPU" in holding.grant.amounts and not holding.group:
                require(left[0, holding.node, "CPU"] >= 0, f"{holding.node} granted CPUs that it lacks")

    def _count_group(self, id, group, left, free):
        ledger, number = self.state.ledger, group.inside.number
        outer = group.pool.group.spec.id if group.pool.group else 0
        for index, amounts in enumerate(group.spec.bundles):
            if (host := ledger.bundle_node(number, index)) < 0:
                continue
            node = self.state.nodes_by_number[host].spec.id
            shares, amounts = self._add_free(free, id, node, number, index), dict(amounts)
            if amounts.pop(GPU_MEMORY, 0) or self.state.nodes[node].failed_devices:
                amounts["GPU"] = sum(units for _, units in shares)
            for name, units in (*amounts.items(), *shares):
                left[id, node, name] += units
                left[outer, node, name] -= units

    def _add_free(self, free, group, node, pool, member):
        """Return the devices that the node or bundle owns."""
        owned = []
        for name, units in self.state.ledger.free(pool, member).items():
            free[group, node, name] += units
        for device, share, unused in self.state.ledger.devices(pool, member):
            free[group, node, device] += unused
            owned.append((device, share))
        return owned
