"""Nodes whose GPUs have sizes and neighbours, and requests in bytes, for the controller's rig."""

from aliquot._control.views.reasons import Reasons
from aliquot._core import WHOLE
from aliquot._gpu_memory import request_for
from aliquot._wire import messages
from aliquot._wire.specs import DeviceSpec, GroupSpec, Needs
from tests.control.harness import Rig, node_spec

GIB = 1 << 30


def card(gib=0, model=None, island=-1, numa=-1):
    return DeviceSpec("", None, model, gib * GIB, island, numa)


def add_node(rig, name, *cards, **offer):
    models = {f"accelerator_type:{each.model}": 1 for each in cards if each.model}
    spec = node_spec(name, GPU=len(cards), **models, **offer)
    devices = tuple(each._replace(id=str(position)) for position, each in enumerate(cards))
    rig.report(name, messages.NodeJoined(spec._replace(devices=devices)))


def rig_with(*cards, **offer):
    rig = Rig()
    add_node(rig, "home", *cards, **offer)
    rig.add_driver()
    return rig


def in_bytes(gib):
    return tuple(sorted(request_for(gib * GIB).items()))


def actor_of(rig, gib, **terms):
    return rig.create_actor(Needs(in_bytes(gib), **terms))


def group_of(rig, *sizes):
    spec = GroupSpec(rig.new_id(), tuple(map(in_bytes, sizes)), "PACK", (), "", False)
    rig.tell(messages.CreateGroup(0, spec))
    return rig.state.groups[spec.id]


def shares(rig, actor):
    """By device, as fractions."""
    held = (pair for grant in actor.worker.grants for pair in rig.state.ledger.grant_devices(grant))
    return {device: units / WHOLE for device, units in held}


def places(rig, group):
    """The node and the devices of each bundle that has a place, by index."""
    ledger, number = rig.state.ledger, group.inside.number
    return {
        index: (rig.state.nodes_by_number[node].spec.id, [at for at, _, _ in ledger.devices(number, index)])
        for index in group.indices
        if (node := ledger.bundle_node(number, index)) >= 0
    }


def cause(rig, request):
    return Reasons(rig.state).of(request).cause
