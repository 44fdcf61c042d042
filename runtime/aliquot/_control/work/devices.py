"""A node's GPUs as the ledger knows them, and what follows when one fails."""

from collections.abc import Iterable

from aliquot._control.state.records import Group, Node, Worker
from aliquot._control.state.state import State
from aliquot._control.work import deaths, groups, resizing
from aliquot._core import MODEL_PREFIX, FrameError
from aliquot._wire import messages
from aliquot._wire.specs import DeviceSpec, NodeSpec


def cards_of(spec: NodeSpec) -> list[tuple[int, list[str], int, int]]:
    """As `Ledger.add_node` takes them."""
    cards = []
    for device in (DeviceSpec(*each) for each in spec.devices):
        models = [MODEL_PREFIX + name for name in (device.model, device.alias) if name]
        cards.append((device.memory, models, device.island, device.numa))
    return cards


def memory_of(node: Node, shares: Iterable[tuple[int, int]]) -> int:
    """What these shares of the node's devices come to, in units of GPU memory."""
    specs = node.spec.devices
    return sum(share * DeviceSpec(*specs[device]).memory for device, share in shares) if specs else 0


def describe_failure(node: Node, device: int) -> str:
    where = node.spec.name or node.spec.hostname
    return f"GPU {node.spec.devices[device][0]} of {where} failed ({node.failed_devices[device].rstrip('.')})"


def on_device_failed(state: State, node: Node, message: messages.DeviceFailed) -> None:
    device, ledger = message.device, state.ledger
    if node.spec.guest or not 0 <= device < len(node.spec.devices):
        raise FrameError("A node reported the failure of a GPU that it does not have.")
    if device in node.failed_devices:
        return
    node.failed_devices[device] = message.reason
    state.changed(node)
    deaths.record_device_failure(state, node, device)
    ledger.remove_device(node.number, device)
    for client in list(node.clients.values()):
        if isinstance(client, Worker) and any(device in dict(ledger.grant_devices(g)) for g in client.grants):
            resizing.end_work(state, client, describe_failure(node, device))
    mend_bundles(state)
    for pool in state.pools():  # Work that is bound to the node may be hopeless now.
        pool.waitlist.wake_all()
        state.unsettled[pool] = None
    state.review_soon()


def mend_bundles(state: State) -> None:
    """Give each bundle that is short of a GPU another one where it is, or else move it if it can go."""
    for group, index in short_bundles(state):
        assert group.inside.number is not None
        if state.ledger.mend(group.inside.number, index):
            group.inside.waitlist.wake_all()
            state.unsettled[group.inside] = None
        elif _must_move(state, group, index):
            node = state.nodes_by_number[state.ledger.bundle_node(group.inside.number, index)]
            failures = " and ".join(describe_failure(node, device) for device in node.failed_devices)
            why = f"its bundle had to move, because {failures or 'one of its GPUs failed'}"
            resizing.lose_places(state, state.ledger.displace(group.inside.number, index), why)
    groups.return_retired(state)


def short_bundles(state: State) -> list[tuple[Group, int]]:
    """Those that are in their places, but lack a GPU that failed. Outer groups come first."""
    short = state.ledger.short_bundles()
    if not short:
        return []
    silent = {node.number for node in state.awaited_nodes.values()}  # Their tasks are not known yet.
    return [
        (group, index)
        for number, index in short
        if (group := state.group_numbered(number)) is not None and not group.vacating
        if state.ledger.bundle_node(number, index) not in silent
    ]


def has_gpu_work(state: State, group: Group, index: int) -> bool:
    """Whether moving the bundle would end work on its healthy GPUs, or an inner group's part of them."""
    ledger, inside = state.ledger, group.inside
    assert inside.number is not None
    taken = {device: owned - free for device, owned, free in ledger.devices(inside.number, index)}
    leaving = (
        share
        for grant in (*inside.ending, *inside.kept)
        if ledger.grant_bundle(grant) == index and not ledger.is_retired(grant)
        for device, share in ledger.grant_devices(grant)
        if device in taken
    )
    return sum(taken.values()) > sum(leaving)


def _must_move(state: State, group: Group, index: int) -> bool:
    """One that still has GPUs goes on serving with them, until it can go without harm and has a place to."""
    assert group.inside.number is not None
    if not state.ledger.devices(group.inside.number, index):
        return True
    if has_gpu_work(state, group, index):
        return False
    (shape,), _, outer, nodes = groups.terms_for(state, group, [index])
    return state.ledger.fit_after(shape, outer, -1, nodes[0] if nodes else None, ()) is not None
