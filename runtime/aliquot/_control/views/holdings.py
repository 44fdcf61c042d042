"""Who holds each part of a pool, read from the ledger. Looking pins no bundle."""

from collections.abc import Iterator
from itertools import filterfalse
from typing import NamedTuple

from aliquot import _wording
from aliquot._control.state.records import Group, Node, Pool, Worker
from aliquot._control.state.state import State


class Holding(NamedTuple):
    """A grant, or a bundle, as the pool that it comes from sees it."""

    holder: Worker | Group
    node: Node
    member: int  # The node's number or the bundle's index; -1 for an inner group's bundle.
    amounts: dict[str, int]
    devices: list[tuple[int, int]]


def members(state: State, pool: Pool) -> dict[int, Node]:
    """A pool's nodes or bundles, by number, and where each is. Lost bundles are left out."""
    if pool.group is None:
        return state.nodes_by_number
    if pool.number is None:
        return {}
    places = {index: state.ledger.bundle_node(pool.number, index) for index in range(len(pool.group.shapes))}
    return {index: state.nodes_by_number[node] for index, node in places.items() if node >= 0}


def node_names(state: State) -> dict[str, str]:
    specs = [node.spec for node in state.nodes_by_number.values()]
    return _wording.node_names({spec.id: spec.name or spec.hostname for spec in specs})


def reserved_groups(state: State) -> list[Group]:
    """Those that hold anything: a removed one does until its last process is gone."""
    groups = (*state.groups.values(), *state.removed_groups.values())
    return [group for group in groups if group.inside.number is not None]


def holdings(state: State, pool: Pool) -> Iterator[Holding]:
    ledger, is_cluster = state.ledger, pool.group is None
    for worker in pool.holders.values():
        lends = worker.actor is None and (worker.blocked or worker.idle_since is not None)
        for grant in filterfalse(ledger.is_retired, worker.grants):
            member = worker.node.number if is_cluster else ledger.grant_bundle(grant)
            amounts = ledger.grant_amounts(grant) | ({"CPU": 0} if lends else {})
            yield Holding(worker, worker.node, member, amounts, ledger.grant_devices(grant))
    for group in reserved_groups(state):
        if group.pool is pool and (number := group.inside.number) is not None:
            for grant, worker in group.inside.ending.items():
                if ledger.is_retired(grant):  # Its bundle goes back to this pool when it has exited.
                    member = worker.node.number if is_cluster else -1
                    yield Holding(
                        worker, worker.node, member, ledger.grant_amounts(grant), ledger.grant_devices(grant)
                    )
            for index, node in members(state, group.inside).items():
                devices = [(device, owned) for device, owned, _ in ledger.devices(number, index)]
                yield Holding(
                    group, node, node.number if is_cluster else -1, ledger.total(number, index), devices
                )
