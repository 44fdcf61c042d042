"""The ledger in a user's amounts, so that a test reads like its story."""

from aliquot._core import Ledger, NodeSet, from_units, to_units


def units(amounts):
    return {name: to_units(amount, name) for name, amount in amounts.items()}


def node_set(nodes):
    return None if nodes is None else NodeSet(nodes)


class Books:
    def __init__(self, *nodes, **options):
        self.ledger = Ledger(**options)
        for node in nodes:
            self.add_node(**node)

    def __getattr__(self, name):
        return getattr(self.ledger, name)

    def add_node(self, **amounts):
        return self.ledger.add_node(units(amounts))

    def shape(self, default_cpu=False, **amounts):
        return self.ledger.shape(units(amounts), default_cpu)

    def shapes(self, bundles):
        return [self.shape(**bundle) for bundle in bundles]

    def grant(self, group=0, bundle=-1, nodes=None, prefer=-1, **amounts):
        return self.ledger.grant(self.shape(**amounts), group, bundle, node_set(nodes), prefer)

    def reserve(self, bundles, strategy="PACK", within=0, nodes=None):
        return self.ledger.reserve(self.shapes(bundles), strategy, within, nodes and map(node_set, nodes))

    def free(self, member=0, group=0):
        return {name: from_units(free) for name, free in self.ledger.free(group, member).items()}

    def gpus_of(self, grant):
        return [device for device, _ in self.ledger.grant_devices(grant)]

    def bundle_nodes(self, group, count):
        return [self.ledger.bundle_node(group, index) for index in range(count)]

    def bundle_gpus(self, group, count):
        return [[device for device, _, _ in self.ledger.devices(group, index)] for index in range(count)]
