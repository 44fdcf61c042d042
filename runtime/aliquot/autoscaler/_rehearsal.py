"""Try groups on a scratch ledger.

The planner can pack more tightly than the ledger's quick search. A task loses nothing by that: what is left
over is planned again. But a group is placed whole or not at all, and would wait for ever beside its nodes.
"""

from collections import Counter
from collections.abc import Sequence

from aliquot._core import CLUSTER, WHOLE, Ledger, NodeSet
from aliquot._labels import matches
from aliquot.autoscaler._encoding import Offer
from aliquot.autoscaler._state import Group, Node, NodeType


def top_up(
    nodes: Sequence[Node], offers: Sequence[Offer], launch: Counter[str], groups: Sequence[Group]
) -> Counter[str] | None:
    """`launch` and as many more nodes as the ledger needs to place each group; None if there are none."""
    if not groups:
        return launch
    launch = launch.copy()
    stage = _Stage()
    for node in [*nodes, *(node for kind, _ in offers for node in [kind.node()] * launch[kind.name])]:
        stage.add(node)
    for group in sorted(set(groups)):
        patience = len(group.bundles)  # By then each bundle could have a node to itself.
        while not stage.holds(group):
            kinds = [kind for kind, available in offers if launch[kind.name] < available]
            kind = _most_helpful(stage, group, kinds)
            if kind is None or not patience:
                return None
            stage.add(kind.node())
            launch[kind.name] += 1
            patience -= 1
    return launch


def _most_helpful(stage: "_Stage", group: Group, kinds: list[NodeType]) -> NodeType | None:
    """The cheapest type of which one more node is enough; else the one that holds most of the bundles."""
    ranked = sorted(kinds, key=lambda kind: kind.cost)
    for kind in ranked:
        if stage.would_hold(group, kind.node()):
            return kind
    bundles = set(group.bundles)
    holds = {
        kind.name: sum(_Stage().would_hold(Group("PACK", (b,)), kind.node()) for b in bundles)
        for kind in ranked
    }
    return max((kind for kind in ranked if holds[kind.name]), key=lambda kind: holds[kind.name], default=None)


class _Stage:
    def __init__(self) -> None:
        self._ledger = Ledger()
        self._nodes: dict[int, Node] = {}

    def add(self, node: Node) -> int:
        gpus, cards = {"GPU": len(node.device_free) * WHOLE}, [(*card, -1, -1) for card in node.cards]
        number = self._ledger.add_node({**node.total, **gpus}, cards)
        self._nodes[number] = node
        used = [(name, units - node.free.get(name, 0)) for name, units in node.total.items() if name != "GPU"]
        shares = [(device, WHOLE - free) for device, free in enumerate(node.device_free) if free < WHOLE]
        if shares or any(units for _, units in used):
            self._ledger.restore_grant(CLUSTER, number, (-1, used, shares))
        return number

    def holds(self, group: Group) -> bool:
        shapes = {bundle: self._ledger.shape(dict(bundle.amounts)) for bundle in set(group.bundles)}
        allowed = {selector: self._select(dict(selector)) for selector in {b.selector for b in shapes}}
        return self._ledger.could_reserve(
            [shapes[bundle] for bundle in group.bundles],
            group.strategy,
            nodes=[allowed[bundle.selector] for bundle in group.bundles],
        )

    def would_hold(self, group: Group, extra: Node) -> bool:
        number = self.add(extra)
        holds = self.holds(group)
        self._ledger.remove_node(number)
        del self._nodes[number]
        return holds

    def _select(self, selector: dict[str, str]) -> NodeSet | None:
        if not selector:
            return None
        return NodeSet(number for number, node in self._nodes.items() if matches(selector, node.labels))
