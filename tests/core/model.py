"""The ledger's rules in plain Python: slow, exhaustive, and sharing no code with the real one."""

from collections import Counter
from dataclasses import dataclass, field

WHOLE = 10_000


@dataclass
class Request:
    amounts: dict
    default_cpu: bool = False
    nodes: frozenset | None = None

    def allows(self, node):
        return self.nodes is None or node in self.nodes


@dataclass(eq=False)
class Charge:
    account: "Account"
    amounts: dict
    shares: dict  # By device.
    lent: bool = False

    def apply(self, sign=1):
        for name, units in self.amounts.items():
            if not (self.lent and name == "CPU"):
                self.account.free[name] -= sign * units
        for device, share in self.shares.items():
            self.account.free_shares[device] -= sign * share
        return self

    def undo(self):
        self.apply(-1)


@dataclass(eq=False)
class Account:
    """A node, or a bundle if it has a request."""

    node: int  # -1 while a bundle is lost.
    total: dict
    owned: dict  # By device.
    request: Request | None = None
    carved: Charge | None = None
    pinned: bool = False
    free: Counter = field(init=False)
    free_shares: dict = field(init=False)

    def __post_init__(self):
        self.free, self.free_shares = Counter(self.total), dict(self.owned)

    def demanded(self, request):
        waived = request.default_cpu and self.request is not None and "CPU" not in self.total
        return {name: units for name, units in request.amounts.items() if not (waived and name == "CPU")}

    def charges(self, request):
        """Every distinct way to fit the request here, the one that the rules choose first."""
        amounts = self.demanded(request)
        if any(units > self.free[name] for name, units in amounts.items()):
            return []
        gpu = amounts.get("GPU", 0)
        if 0 < gpu < WHOLE:
            roomy = sorted((free, device) for device, free in self.free_shares.items() if free >= gpu)
            return [Charge(self, amounts, {device: gpu}) for _, device in roomy]
        untouched = [device for device, free in self.free_shares.items() if free == WHOLE][: gpu // WHOLE]
        shares = dict.fromkeys(untouched, WHOLE)
        return [Charge(self, amounts, shares)] if len(untouched) == gpu // WHOLE else []

    def emptied(self):
        return Account(self.node, self.total, self.owned, self.request)


def new_node(number, amounts):
    gpu = amounts.get("GPU", 0)
    return Account(number, amounts, dict.fromkeys(range(-(-gpu // WHOLE)), min(gpu, WHOLE)))


def new_bundle(request, carved):
    return Account(carved.account.node, carved.amounts, carved.shares, request, carved)


def fitting(accounts, request):
    return [account for account in accounts if request.allows(account.node) and account.charges(request)]


def node_room(node):
    room = 16 * node.free["GPU"] + max(node.free["CPU"], 0)
    return room, sum(free**2 for free in node.free_shares.values()), node.node


def bundle_room(bundle):
    return "GPU" in bundle.total, bundle.free["GPU"], bundle.free["CPU"]


def best_fit(nodes, request):
    node = min(fitting(nodes, request), key=node_room, default=None)
    return node and node.charges(request)[0]


def keeps_to(strategy, nodes):
    if strategy == "STRICT_PACK":
        return len(set(nodes)) <= 1
    return strategy != "STRICT_SPREAD" or len(set(nodes)) == len(nodes)


def place(accounts, requests, strategy, nodes=()):
    """Try every placement. Return the first that fits, as charges that are not applied, or None."""
    if not requests:
        return []
    for account in accounts:
        for charge in account.charges(requests[0]) if requests[0].allows(account.node) else ():
            if keeps_to(strategy, (*nodes, account.node)):
                charge.apply()
                rest = place(accounts, requests[1:], strategy, (*nodes, account.node))
                charge.undo()
                if rest is not None:
                    return [charge, *rest]
    return None
