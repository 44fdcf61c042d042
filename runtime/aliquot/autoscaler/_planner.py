"""Which nodes to add. A pure function of the nodes, the demand and the node types."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from aliquot.autoscaler._encoding import Fit, Offer, fit
from aliquot.autoscaler._rehearsal import top_up
from aliquot.autoscaler._state import TYPE_LABEL, Demand, Group, Node, NodeType, Request

_UNLIMITED = 1 << 40

T = TypeVar("T")
Unmet = Counter[Request | Group]
_Need = Callable[[list[Node], list[Offer]], tuple[Counter[str], Unmet]]


@dataclass(frozen=True)
class Plan:
    launch: dict[str, int]
    cost: float
    unmet: Unmet  # What will still have no room.

    @property
    def score(self) -> tuple[int, float]:
        return self.unmet.total(), round(self.cost, 9)


def make_plan(nodes: Sequence[Node], demand: Demand, offers: Sequence[Offer]) -> Plan:
    """`nodes` includes those still starting.

    The cluster must hold the floor, and must hold what runs and waits, but not both at once. Nodes added
    for either count towards the other, so both orders are tried.
    """

    def work(nodes: list[Node], offers: list[Offer]) -> tuple[Counter[str], Unmet]:
        return _fit_work(
            nodes, offers, Counter(dict(demand.waiting)) + Counter(dict(demand.on_top)), demand.groups
        )

    def floor(nodes: list[Node], offers: list[Offer]) -> tuple[Counter[str], Unmet]:
        emptied = [Node.empty(node.id, node.labels, node.total, node.cards) for node in nodes]
        found = fit(emptied, offers, dict(demand.floor), ())
        return found.launch, Counter(found.left_out)

    needs: list[_Need] = [work] if demand.waiting or demand.groups or demand.on_top else []
    needs += [floor] if demand.floor else []
    plan = _meet_in_turn(nodes, offers, [_minimums, *needs])
    if plan.launch and len(needs) == 2:
        return min(plan, _meet_in_turn(nodes, offers, [_minimums, floor, work]), key=lambda plan: plan.score)
    return plan


def offers_for(
    node_types: Collection[NodeType], counts: Mapping[str, int], paused: Collection[str] = ()
) -> list[Offer]:
    """How many more of each type may be launched, given how many exist."""
    offers = []
    for kind in sorted(node_types, key=lambda kind: kind.name):
        most = _UNLIMITED if kind.max_workers is None else kind.max_workers
        offers.append(Offer(kind, 0 if kind.name in paused else max(0, most - counts.get(kind.name, 0))))
    return offers


def types_that_hold(work: Request | Group, node_types: Collection[NodeType]) -> list[str]:
    """The types that could take the request, or a part of the group; none if it can never be placed."""
    if isinstance(work, Request):
        parts = [Group("PACK", (work,))]
    elif work.strategy == "STRICT_PACK":
        parts = [work]
    else:
        parts = [Group("PACK", (bundle,)) for bundle in set(work.bundles)]
    hosts = [
        {kind.name for kind in node_types if fit([kind.node()], [], {}, [part]).groups_fit} for part in parts
    ]
    return sorted(set().union(*hosts)) if all(hosts) else []


def _meet_in_turn(nodes: Sequence[Node], offers: Sequence[Offer], needs: list[_Need]) -> Plan:
    launch: Counter[str] = Counter()
    unmet: Unmet = Counter()
    for need in needs:
        added = [node for kind, _ in offers for node in [kind.node()] * launch[kind.name]]
        left = [Offer(kind, available - launch[kind.name]) for kind, available in offers]
        more, missing = need([*nodes, *added], left)
        launch += more
        unmet += missing
    return Plan(dict(sorted(launch.items())), sum(kind.cost * launch[kind.name] for kind, _ in offers), unmet)


def _minimums(nodes: list[Node], offers: list[Offer]) -> tuple[Counter[str], Unmet]:
    present = Counter(node.labels.get(TYPE_LABEL) for node in nodes)
    short = {kind.name: min(kind.min_workers - present[kind.name], available) for kind, available in offers}
    return +Counter(short), Counter()


def _fit_work(
    nodes: list[Node], offers: list[Offer], requests: Counter[Request], groups: Sequence[Group]
) -> tuple[Counter[str], Unmet]:
    """No node is added for a part of a group that cannot be placed whole."""
    admitted = list(groups)
    found = _fit_rehearsed(nodes, offers, requests, admitted)
    if not found.groups_fit:
        admitted = _groups_that_fit(nodes, offers, groups)
        found = _fit_rehearsed(nodes, offers, requests, admitted)
    unmet: Unmet = Counter(found.left_out)
    unmet.update(Counter(groups) - Counter(admitted))
    return found.launch, unmet


def _fit_rehearsed(
    nodes: list[Node], offers: list[Offer], requests: Counter[Request], groups: list[Group]
) -> Fit:
    found = fit(nodes, offers, requests, groups)
    launch = top_up(nodes, offers, found.launch, groups) if found.groups_fit else None
    return found._replace(groups_fit=False) if launch is None else found._replace(launch=launch)


def _groups_that_fit(nodes: list[Node], offers: list[Offer], groups: Sequence[Group]) -> list[Group]:
    def fit_together(some: list[Group]) -> bool:
        return _fit_rehearsed(nodes, offers, Counter(), some).groups_fit

    possible = {group for group in set(groups) if fit_together([group])}
    queue = sorted((group for group in groups if group in possible), key=lambda group: len(group.bundles))
    return longest_prefix(queue, fit_together)


def longest_prefix(items: list[T], is_good: Callable[[list[T]], bool]) -> list[T]:
    """Bisect, after trying all of the items and then one, which are the usual answers' quickest tests."""
    good, bad, attempt = 0, len(items) + 1, len(items)
    while good < attempt < bad:
        if is_good(items[:attempt]):
            good = attempt
        else:
            bad = attempt
        attempt = (good + bad) // 2 if good else 1
    return items[:good]
