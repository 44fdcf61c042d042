"""Turn nodes and demand into a packing problem, and its answer back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from aliquot._core import GPU_MEMORY, WHOLE
from aliquot._labels import matches
from aliquot.autoscaler._packing import pack
from aliquot.autoscaler._packing.problem import Bin, Capacity, Item, Problem, take
from aliquot.autoscaler._state import Group, Node, NodeType, Request

Selector = tuple[tuple[str, str], ...]

_MOST_CHECKS = 200_000  # Pairs of a request and a node. Beyond, the packer finds out what fits where.


class Offer(NamedTuple):
    node_type: NodeType
    available: int


class Fit(NamedTuple):
    launch: Counter[str]
    left_out: Counter[Request]
    groups_fit: bool


class _Piece(NamedTuple):
    """Requests that go on one node together: a task, a bundle, or a whole STRICT_PACK group."""

    requests: tuple[Request, ...]
    apart: Group | None = None  # The STRICT_SPREAD group that it belongs to.


def fit(
    nodes: Iterable[Node], offers: Sequence[Offer], requests: Mapping[Request, int], groups: Sequence[Group]
) -> Fit:
    """The cheapest nodes to add so that the free capacity holds as much of the demand as it can."""
    grouped = Counter(piece for group in groups for piece in _pieces(group))
    pieces = Counter({_Piece((request,)): count for request, count in requests.items()}) + grouped
    if not pieces:
        return Fit(Counter(), Counter(), True)
    used, left_out = pack(_Encoder(pieces, groups).problem(nodes, offers))
    launch = Counter({offer.node_type.name: count for offer, count in zip(offers, used, strict=False)})
    unplaced: Counter[Request] = Counter()
    groups_fit = True
    for (piece, wanted), count in zip(pieces.items(), left_out, strict=True):
        unplaced[piece.requests[0]] += min(count, wanted - grouped[piece])
        groups_fit &= wanted - count >= grouped[piece]
    return Fit(+launch, +unplaced, groups_fit)


def _pieces(group: Group) -> list[_Piece]:
    if group.strategy == "STRICT_PACK":
        return [_Piece(group.bundles)]
    return [
        _Piece((bundle,), group if group.strategy == "STRICT_SPREAD" else None) for bundle in group.bundles
    ]


class _Encoder:
    """A STRICT_SPREAD group becomes a resource of which each bundle takes one and each node has one.

    n equal groups share a resource of which a node has n. By König's edge-colouring theorem, such a packing
    can always be dealt out into n groups that each use a node at most once.
    """

    def __init__(self, pieces: Counter[_Piece], groups: Sequence[Group]) -> None:
        requests = [request for piece in pieces for request in piece.requests]
        self._pieces = pieces
        names = {name for request in requests for name, _ in request.amounts}
        self._names, self._has_bytes = sorted(names - {"GPU", GPU_MEMORY}), GPU_MEMORY in names
        self._selectors = {request.selector for request in requests}
        self._spread = Counter(group for group in groups if group.strategy == "STRICT_SPREAD")

    def problem(self, nodes: Iterable[Node], offers: Sequence[Offer]) -> Problem:
        """The bins are the offers, in order, then the kinds of node that have room for something."""
        items = [self._item(piece) for piece in self._pieces]
        needs = [frozenset(request.selector for request in piece.requests) for piece in self._pieces]
        total = sum(self._pieces.values())
        owned = Counter(map(self._describe, nodes))
        candidates = [
            *((*self._describe(kind.node()), kind.cost, min(limit, total)) for kind, limit in offers),
            *((free, met, 0.0, count) for (free, met), count in sorted(owned.items())),
        ]
        bins: list[Bin] = []
        hosts: list[list[int]] = [[] for _ in items]
        unchecked: dict[frozenset[Selector], list[int]] = {need: [] for need in needs}
        for free, met, cost, limit in candidates:
            allowed = {need for need in unchecked if need.issubset(met)}
            if cost or len(items) * len(candidates) <= _MOST_CHECKS:
                lists = [
                    hosts[at]
                    for at, item in enumerate(items)
                    if needs[at] in allowed and take(free, item, 1)[0]
                ]
            else:
                lists = [unchecked[need] for need in allowed]
            for found in lists:
                found.append(len(bins))
            if lists or cost:
                bins.append(Bin(free, cost, limit))
        join = cache(lambda need, found: frozenset([*found, *unchecked[need]]))
        hosted = (item._replace(hosts=join(needs[at], tuple(hosts[at]))) for at, item in enumerate(items))
        return Problem(tuple(hosted), tuple(self._pieces.values()), tuple(bins))

    def _item(self, piece: _Piece) -> Item:
        bundles = [dict(request.amounts) for request in piece.requests]
        amounts = [sum(bundle.get(name, 0) for bundle in bundles) for name in self._names]
        amounts += [int(group == piece.apart) for group in self._spread]
        memory = sorted((bundle[GPU_MEMORY] for bundle in bundles if GPU_MEMORY in bundle), reverse=True)
        gpus = [bundle["GPU"] for bundle in bundles if "GPU" in bundle and GPU_MEMORY not in bundle]
        shares = tuple(sorted((gpu for gpu in gpus if gpu < WHOLE), reverse=True))
        return Item(tuple(amounts), sum(gpu // WHOLE for gpu in gpus), shares, frozenset(), tuple(memory))

    def _describe(self, node: Node) -> tuple[Capacity, tuple[Selector, ...]]:
        """What a node has free, and the selectors that it meets. Nothing else about it matters.

        Where its cards differ, it is credited only with the size and the models that all the free ones have.
        """
        cards = {card for card, free in zip(node.cards, node.device_free, strict=False) if free}
        size = min((card.size for card in cards), default=0) if self._has_bytes else 0
        models = {name for card in set(node.cards) for name in card.models}
        unsure = {name for card in cards for name in models.difference(card.models)}
        free_amounts = (0 if name in unsure else node.free.get(name, 0) for name in self._names)
        amounts = (*free_amounts, *self._spread.values())
        partial = tuple(sorted(free for free in node.device_free if 0 < free < WHOLE))
        met = sorted(selector for selector in self._selectors if matches(dict(selector), node.labels))
        return Capacity(amounts, node.device_free.count(WHOLE), partial, size), tuple(met)
