"""The promises that can be judged only once nothing moves: no silent hang, exact demand, nothing left."""

from collections import Counter

from aliquot._client.state.actor_lane import ActorLane
from aliquot._control.state.records import ActorState, GroupState
from aliquot._control.views import resources
from aliquot._control.views.reasons import Reasons
from aliquot._control.work import groups
from aliquot._core import CLUSTER, GPU_MEMORY, WHOLE
from aliquot._wire.payloads import references_in
from tests.simulation.devices import share_on
from tests.simulation.violations import require


def at_rest(world):
    state, waiting = world.controller.state, Counter()
    for caller in world.callers():
        _check_calls(world, caller)
        for lane in caller.client.routes.task_lanes.values():
            if queued := [call for call in lane.queue if not call.cancelled]:
                needs, group = world.checker.lanes[lane.number]
                _check_wait(world, caller.driver, caller, queued[0].template.spec.name, needs, group)
                waiting[needs.amounts] += 0 if group else len(queued)
    for id, actor in state.actors.items():
        if actor.state in (ActorState.PENDING_CREATION, ActorState.RESTARTING):
            require(actor.queue is not None, f"{actor.name} neither runs nor waits")
            needs, group = actor.queue.needs, world.checker.actors[id][1]
            driver = world.drivers_by_namespace[actor.job.spec.namespace]
            _check_wait(world, driver, None, actor.name, needs, group)
            waiting[needs.amounts or (("CPU", WHOLE),)] += not group
        elif actor.state is ActorState.DEPENDENCIES_UNREADY:
            require(
                any(_is_promised(state, id) for _, id in actor.spec.inputs), f"{actor.name} has its inputs"
            )
    for group in world.checker.groups.values():
        _check_group(world, group)
    reasons = Reasons(state)
    for request in (request for pool in state.pools() for request in pool.users if request.queue):
        cause = reasons.of(request).cause
        require(
            "needs" in cause or "placement group" in cause, f"{request.name} is said to wait as it {cause}"
        )
    demand = Counter()
    for entry in resources.demand(state)["waiting"]:
        demand[tuple(entry["amounts"].items())] += entry["count"]
    require(+demand == +waiting, f"the demand is {demand}, but {waiting} waits")
    _check_objects(world)


def every_waiting_task_is_asked_for(world):
    """However long the running tasks take, the controller knows of each task that has not begun."""
    running = {worker.invocation for worker in world.workers.values()}
    for caller in world.callers():
        waiting = Counter(
            each.call.lane
            for each in caller.unfinished.values()
            if not (each in running or each.call.unresolved)
        )
        for lane in caller.client.routes.task_lanes.values():
            known = world.controller.state.clients[caller.id].lanes[lane.number].waiting
            require(
                known == waiting[lane], f"{waiting[lane]} tasks wait, and the controller knows of {known}"
            )


def nothing_is_held_for_no_reason(world):
    """The program has dropped its references, so only unfinished work can need any."""
    for caller in world.callers():
        is_reading = any(reader.caller is caller for reader in world.readers)
        if not (caller.refs or caller.unfinished or caller.client.requests.expected or is_reading):
            is_running = getattr(caller, "running", None) or any(caller.client.links.calls_in_flight())
            kept = caller.client.lineage._kept
            blobs = {id for ref, _ in kept.values() for id in references_in(ref._payload)}
            held = caller.client.references._holds.keys() - kept.keys() - blobs
            require(is_running or not held, f"client {caller.id} never lets go")


def only_detached_work_is_left(world):
    state = world.controller.state
    require(not world.drivers, "a driver could not leave")
    lasting = {actor.job for actor in state.actors.values() if actor.spec.detached and not actor.death}
    require(set(state.jobs.values()) == lasting, "a job outlives its driver")
    for worker in world.workers:
        require(state.workers[worker].job in lasting, f"worker {worker} outlives its driver")
    for group in state.groups.values():
        require(group.spec.detached or group.job in lasting, f"group {group.name} outlives its driver")
    at_rest(world)


def everything_is_forgotten(world):
    state = world.controller.state
    records = "jobs clients workers idle_workers leases actors groups actor_names group_names objects"
    for name in (*records.split(), "unsettled", "deferring", "inline_bytes"):
        require(not getattr(state, name), f"the controller still has {name}")
    of_pools = "queues users holders transient reservations ending kept running unasked preemptible"
    for name in of_pools.split():
        require(not getattr(state.cluster, name), f"the cluster still has {name}")
    require(not world.checker.groups, "a removed group keeps its bundles")
    require(world.controller.wake_at is None, "a timer runs in an empty cluster")
    for node in state.nodes.values():
        agent = world.agents[node.spec.id]
        require(not (node.clients or node.idle_workers or node.blobs), f"{node.spec.id} still has records")
        require(not (agent.clients or agent.jobs), f"{node.spec.id} still has processes or jobs")
        require(not agent.blobs & world.checker.sealed, f"{node.spec.id} still has blobs")
        require(
            state.ledger.free(CLUSTER, node.number) == +Counter(resources.working_amounts(node)),
            f"{node.spec.id} is not whole",
        )


def _check_calls(world, caller):
    state = world.controller.state
    for invocation in caller.unfinished.values():
        _check_call(world, invocation.call, invocation)
    for actor, lane in caller.client.routes.actor_lanes.items():
        record = state.actors.get(actor)
        require(record and not record.death, f"client {caller.id} never heard that actor {actor} died")
        require(
            (lane._place and lane._place.worker) == (record.worker and record.worker.id),
            f"actor {actor} is not where it was said to be",
        )
    awaited = {asker.reply for group in state.groups.values() for asker in group.when_ready}
    awaited |= world.losses.awaited()
    for id in caller.client.requests.expected:
        require(id in awaited or _is_promised(state, id), f"client {caller.id} never got answer {id}")


def _check_call(world, call, invocation):
    """It waits for a blocked worker, for an argument, or in a lane that the controller is asked to serve."""
    lane = call.lane
    if call.link is not None:
        worker = world.workers.get(call.link.worker)
        is_held_up = worker and worker.blocked and (worker.birth or worker.invocation is invocation)
        require(is_held_up, "a call was sent, and nothing will answer it")
        return
    routes = invocation.caller.client.routes
    require(lane in routes.lanes() and call in lane.unsent(), "a call was lost")
    if call.unresolved:
        require(any(not ref._done for _, ref in call.inputs), "a call waits for arguments that it has")
    elif isinstance(lane, ActorLane):
        is_behind = next(lane.unsent()).unresolved
        require(is_behind or lane._place is None, "a call is never sent to its actor")


def _is_promised(state, id):
    return id in state.objects and state.objects[id].producer is not None


def _check_wait(world, driver, caller, name, needs, group):
    """It must not fit, counting kept workers as gone; and if it never will, its driver must know."""
    holdings = world.checker.holdings
    require(not _fits(world, needs, group, _kept_workers(world)), f"{name} waits although it fits")
    record = world.checker.groups.get(group)
    is_short = record and record.inside.number in dict(world.controller.state.ledger.short_bundles())
    if not driver.alive or is_short or (record and record.state is not GroupState.CREATED):
        return
    said = sum(f" {name} cannot start" in line for line in driver.warnings)
    heads = 1 + world.outages.restarts  # Each warns anew.
    require(
        said <= heads * max(1, len(world.checker.lanes_named[name])), f"{name} was warned of {said} times"
    )
    others = holdings.keys() - _blocked_ancestors(world, caller)
    anywhere = needs._replace(bundles=())  # Bundles may trade indices.
    is_deadlock = (
        caller and _fits(world, needs, group, holdings) and not _fits(world, anywhere, group, others)
    )
    is_impossible = not _fits(world, needs, group, None)
    require(said or not (is_impossible or (is_deadlock and not needs.soft)), f"{name} hangs in silence")


def _blocked_ancestors(world, caller):
    chain = set()
    while (
        getattr(caller, "blocked", False) and caller.id in world.checker.holdings and caller.id not in chain
    ):
        chain.add(caller.id)
        caller = world.workers.get(world.checker.holdings[caller.id].caller)
    return chain


def _fits(world, needs, group, without):
    """By looking at every node or bundle, as if the workers `without` had ended; with None, as if empty."""
    state = world.controller.state
    if group:
        record = world.checker.groups[group]
        if (pool := record.inside.number) is None:
            return False
        hosts = {index: state.ledger.bundle_node(pool, index) for index in range(len(record.shapes))}
    else:
        pool, hosts = CLUSTER, {number: number for number in state.nodes_by_number}
    part = {name: units // max(len(needs.bundles), 1) for name, units in needs.amounts}
    fitting = {
        member
        for member, host in hosts.items()
        if host >= 0
        and not state.nodes_by_number[host].drain_reason
        and _allows(state.nodes_by_number[host].spec, needs, group)
        and _has_room(
            state.nodes_by_number[host].spec,
            part,
            needs.default_cpu,
            *_room(world, group, pool, member, without),
        )
    }
    if needs.soft and not fitting and not _fits(world, needs._replace(soft=False), group, None):
        return _fits(world, needs._replace(node="", soft=False), group, without)
    return fitting >= set(needs.bundles) if needs.bundles else bool(fitting)


def _allows(node, needs, group):
    has_cpu = "CPU" in node.amounts or not needs.on_cpu_node or group
    return has_cpu and needs.node in ("", node.id) and dict(needs.selector).items() <= node.labels.items()


def _room(world, group, pool, member, without):
    state, ledger = world.controller.state, world.controller.state.ledger
    total, devices = ledger.total(pool, member), ledger.devices(pool, member)
    if without is None:
        return total, total, {device: owned for device, owned, _ in devices}
    free, shares = Counter(ledger.free(pool, member)), {device: unused for device, _, unused in devices}
    for worker in without:
        holding = world.checker.holdings[worker]
        for grant in state.workers[worker].grants if holding.group == group else ():
            if member == (ledger.grant_bundle(grant) if group else ledger.grant_node(grant)):
                amounts = ledger.grant_amounts(grant)
                free.update(
                    {name: units for name, units in amounts.items() if name != "CPU" or not holding.cpus_lent}
                )
                for device, share in ledger.grant_devices(grant):
                    shares[device] += share
    return total, free, shares


def _has_room(node, part, default_cpu, total, free, shares):
    gpu = part.get("GPU", 0)
    if gpu and sum(shares[at] >= share_on(node, at, part) for at in shares) < max(gpu // WHOLE, 1):
        return False
    waived = "CPU" if default_cpu and not total.get("CPU") else ""
    return all(units <= free.get(name, 0) for name, units in part.items() if name not in (waived, GPU_MEMORY))


def _check_group(world, group):
    state = world.controller.state
    require(group.state is not GroupState.REMOVED, f"the removed group {group.name} keeps its bundles")
    if group.state is GroupState.CREATED or group.pool.number is None:
        return
    grants = [grant for id in _kept_workers(world) for grant in state.workers[id].grants]
    require(not groups.could_reserve(state, group, grants), f"the group {group.name} waits although it fits")
    is_possible = state.ledger.could_reserve(group.shapes, group.spec.strategy, group.pool.number, None, None)
    require(group.warned or is_possible, f"the group {group.name} hangs in silence")


def _kept_workers(world):
    holdings = world.checker.holdings
    return {id for id in holdings if not holdings[id].lease and not world.workers[id].birth}


def _check_objects(world):
    """Exactly those exist that a process, an actor's constructor or another such object refers to."""
    state = world.controller.state
    callers = world.callers()
    roots = [id for caller in callers for id in caller.refs if caller.holds(id)]
    roots += [id for actor in state.actors.values() if not actor.death for id in actor.pins]
    freed = reachable(state, roots) - state.objects.keys()
    require(not freed, f"the objects {freed} are referred to, but were freed")
    # A hold that a worker made for a reply which never came lasts as long as the caller.
    roots += [id for caller in callers for id in (*caller.client.references._holds, *+caller.promised)]
    kept = state.objects.keys() - reachable(state, roots)
    require(not kept, f"the objects {kept} are never freed")


def reachable(state, roots):
    unvisited, found = list(roots), set()
    while unvisited:
        if (id := unvisited.pop()) not in found:
            found.add(id)
            unvisited += references_in(state.objects[id].payload) if id in state.objects else ()
    return found
