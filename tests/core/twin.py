"""Does each operation on the ledger and on the model, and asserts that they agree."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

import pytest

from aliquot._core import WHOLE, Ledger, LedgerError, NodeSet
from tests.core import model


@dataclass
class Group:
    strategy: str
    within: int
    bundles: list


class Twin:
    def __init__(self, policy):
        self.ledger, self.policy = Ledger(policy), policy
        self.nodes, self.groups, self.grants = {}, {}, {}
        self.node_sets = {None: None}
        self.expected = set()

    def members(self, group):
        return dict(enumerate(self.groups[group].bundles)) if group else self.nodes

    def is_open(self, account):
        return account.node >= 0

    def eligible(self, group, index=-1):
        """The open accounts that a request may end up in."""
        accounts = list(self.members(group).values())
        if index >= 0:
            named = accounts[index]
            kin = [a for a in accounts if a.request == named.request and not a.pinned]
            accounts = [named] if named.pinned or named.node < 0 else kin
        return [account for account in accounts if self.is_open(account)]

    def node_set(self, request):
        if request.nodes not in self.node_sets:
            self.node_sets[request.nodes] = NodeSet(request.nodes)
        return self.node_sets[request.nodes]

    def shape(self, request):
        return self.ledger.shape(request.amounts, request.default_cpu)

    def query(self, request, group, index):
        return self.shape(request), group, index, self.node_set(request)

    def terms(self, requests, strategy, within):
        return list(map(self.shape, requests)), strategy, within, list(map(self.node_set, requests))

    @contextmanager
    def ended(self, grants):
        for grant in grants:
            self.grants[grant].undo()
        yield
        for grant in grants:
            self.grants[grant].apply()

    def add_node(self, amounts):
        number = self.ledger.add_node(amounts)
        self.nodes[number] = model.new_node(number, amounts)

    def remove_node(self, node):
        for grant in [grant for grant, charge in self.grants.items() if charge.account.node == node]:
            with pytest.raises(LedgerError):
                self.ledger.remove_node(node)
            self.release(grant)
        hit = [number for number, group in self.groups.items() if node in [b.node for b in group.bundles]]
        assert self.ledger.remove_node(node) == hit
        del self.nodes[node]
        for bundle in (b for number in hit for b in self.groups[number].bundles if b.node == node):
            bundle.node, bundle.carved, bundle.owned, bundle.free_shares = -1, None, {}, {}
            bundle.free.clear()

    def grant(self, request, group=0, index=-1, prefer=-1):
        choices = model.fitting(self.eligible(group, index), request)
        grant = self.ledger.grant(*self.query(request, group, index), prefer)
        assert bool(grant) == bool(choices)
        if not grant:
            return
        if index >= 0:
            account = self.bind_index(self.groups[group].bundles, index, choices)
        else:
            member = self.ledger.grant_bundle(grant) if group else self.ledger.grant_node(grant)
            account = self.members(group)[member]
            if "GPU" not in request.amounts:
                choices = [choice for choice in choices if choice.node == prefer] or choices
            assert account in self.narrowed(choices, request, group)
        self.grants[grant] = account.charges(request)[0].apply()

    def narrowed(self, choices, request, group):
        """The choices that the rules leave."""
        if group and request.amounts:
            return [min(choices, key=model.bundle_room)]
        if "GPU" in request.amounts:
            return [min(choices, key=model.node_room)] if self.policy == "best_fit" else choices
        return [choice for choice in choices if "GPU" not in choice.total] or choices

    def bind_index(self, bundles, index, choices):
        account = bundles[index] if bundles[index] in choices else min(choices, key=model.bundle_room)
        other = bundles.index(account)
        bundles[index], bundles[other] = account, bundles[index]
        account.pinned = True
        return account

    def release(self, grant):
        self.ledger.release(grant)
        self.grants.pop(grant).undo()
        with pytest.raises(LedgerError):
            self.ledger.release(grant)

    def set_lent(self, grant, lent):
        (self.ledger.lend if lent else self.ledger.reclaim)(grant)
        with self.ended([grant]):
            self.grants[grant].lent = lent

    def expect_end(self, grant, expected):
        self.ledger.expect_end(grant, expected)
        (self.expected.add if expected else self.expected.discard)(grant)

    def expected_grants(self):
        return [grant for grant in self.grants if grant in self.expected]

    def check_supply(self, group, later):
        accounts = [account for account in self.members(group).values() if self.is_open(account)]
        with self.ended(self.expected_grants() if later else []):
            for name in {"CPU", "GPU"}.union(*(account.total for account in accounts)):
                amounts = [max(account.free[name], 0) for account in accounts]
                pieces = map(largest_gpu_request, accounts) if name == "GPU" else amounts
                assert self.ledger.supply(group, name, later) == (max(pieces, default=0), sum(amounts))

    def fits_after(self, request, group, index, ending):
        with self.ended(ending):
            return bool(model.fitting(self.eligible(group, index), request))

    def foresee(self, request, group, index, ending):
        fits_later = self.fits_after(request, group, index, self.expected_grants())
        assert self.ledger.fits_later(*self.query(request, group, index)) == bool(fits_later)
        query = self.query(request, group, index)
        needed = self.ledger.fit_after(*query, ending)
        assert (needed is not None) == self.fits_after(request, group, index, ending)
        if model.fitting([account.emptied() for account in self.eligible(group, index)], request):
            assert self.ledger.could_ever_fit(*query)
        elif all(map(self.is_open, self.members(group).values())):
            assert not self.ledger.could_ever_fit(*query)
        if needed is None:
            assert self.ledger.hold_back(*query, ending) == 0
            return
        assert set(needed) <= set(ending)
        assert self.fits_after(request, group, index, needed)
        assert not any(self.fits_after(request, group, index, set(needed) - {spared}) for spared in needed)
        if needed:
            self.hold_back(request, self.ledger.hold_back(*query, ending), needed)

    def hold_back(self, request, grant, needed):
        account = self.grants[needed[0]].account
        with self.ended(needed):
            wanted = account.charges(request)[0]
        shares = {device: min(units, account.free_shares[device]) for device, units in wanted.shares.items()}
        amounts = {name: min(units, account.free[name]) for name, units in wanted.amounts.items()}
        amounts["GPU"] = sum(shares.values())
        self.grants[grant] = model.Charge(account, positive(amounts), positive(shares)).apply()

    def could_reserve(self, requests, strategy, within, ending):
        terms = self.terms(requests, strategy, within)
        assert self.ledger.could_reserve_later(*terms) == self.ledger.could_reserve(
            *terms, self.expected_grants()
        )
        accounts = self.eligible(within)
        if ending is None:
            accounts = [account.emptied() for account in accounts]
        with self.ended(ending or ()):
            expected = model.place(accounts, requests, strategy) is not None
        assert self.ledger.could_reserve(*self.terms(requests, strategy, within), ending) == expected

    def reserve(self, requests, strategy, within=0):
        accounts = self.eligible(within)
        expected = model.place(accounts, requests, strategy) is not None
        number = self.ledger.reserve(*self.terms(requests, strategy, within))
        assert bool(number) == expected
        if not number:
            return
        strict_form_fits = strategy in ("PACK", "SPREAD") and model.place(
            accounts, requests, f"STRICT_{strategy}"
        )
        self.groups[number] = Group(strategy, within, [model.Account(-1, {}, {}, r) for r in requests])
        self.adopt_bundles(number)
        if strict_form_fits:
            assert model.keeps_to(f"STRICT_{strategy}", [b.node for b in self.groups[number].bundles])

    def repair(self, number):
        group = self.groups[number]
        lost = [bundle.request for bundle in group.bundles if bundle.node < 0]
        kept = tuple(bundle.node for bundle in group.bundles if bundle.node >= 0)
        expected = model.place(self.eligible(group.within), lost, group.strategy, kept) is not None
        assert self.ledger.repair(number) == expected
        if expected:
            self.adopt_bundles(number)

    def adopt_bundles(self, number):
        """Many placements are right, so take the ledger's, after checking that it is one of them."""
        group = self.groups[number]
        placed = [index for index, bundle in enumerate(group.bundles) if bundle.node < 0]
        options = [self.possible_charges(number, index) for index in placed]
        charges = next(charges for charges in product(*options) if self.explains(group.within, charges))
        places = {}
        for index, charge in zip(placed, charges, strict=True):
            old = group.bundles[index]
            group.bundles[index] = replace(model.new_bundle(old.request, charge.apply()), pinned=old.pinned)
            places.setdefault(repr(old.request), []).append((charge.account.node, *charge.shares))
        assert all(of_equals == sorted(of_equals) for of_equals in places.values())
        assert model.keeps_to(group.strategy, [bundle.node for bundle in group.bundles])

    def possible_charges(self, number, index):
        group = self.groups[number]
        request, node = group.bundles[index].request, self.ledger.bundle_node(number, index)
        shares = {device: owned for device, owned, _ in self.ledger.devices(number, index)}
        gpu = request.amounts.get("GPU", 0)
        assert sum(shares.values()) == gpu and set(shares.values()) <= {min(gpu, WHOLE)}
        return [
            model.Charge(parent, parent.demanded(request), shares)
            for parent in model.fitting(self.eligible(group.within), request)
            if parent.node == node and shares.keys() <= parent.owned.keys()
        ]

    def explains(self, within, charges):
        for charge in charges:
            charge.apply()
        agrees = all(self.shown(within, n) == expected_view(a) for n, a in self.members(within).items())
        overdrawn = any(charge.account.free[name] < 0 for charge in charges for name in charge.amounts)
        for charge in charges:
            charge.undo()
        return agrees and not overdrawn

    def pin(self, number):
        self.ledger.pin(number)
        for bundle in self.groups[number].bundles:
            bundle.pinned = True

    def unreserve(self, number):
        bundles = self.groups[number].bundles
        for inner in [inner for inner, group in self.groups.items() if group.within == number]:
            self.unreserve(inner)
        for grant in [grant for grant, charge in self.grants.items() if charge.account in bundles]:
            self.release(grant)
        self.ledger.unreserve(number)
        for bundle in self.groups.pop(number).bundles:
            if bundle.carved:
                bundle.carved.undo()

    def shown(self, group, member):
        return (
            self.ledger.total(group, member),
            self.ledger.free(group, member),
            self.ledger.devices(group, member),
        )

    def check(self):
        for group in (0, *self.groups):
            for member, account in self.members(group).items():
                assert self.shown(group, member) == expected_view(account)
                assert self.ledger.bundle_node(group, member) == account.node
            self.check_supply(group, False)
            self.check_supply(group, True)
        held = {}
        for grant, charge in self.grants.items():
            assert self.ledger.grant_node(grant) == charge.account.node
            assert self.ledger.grant_amounts(grant) == charge.amounts
            assert self.ledger.grant_devices(grant) == sorted(charge.shares.items())
            for device, share in charge.shares.items():
                held[charge.account.node, device] = held.get((charge.account.node, device), 0) + share
        assert all(share <= WHOLE for share in held.values())

    def give_everything_back(self):
        for number in [number for number, group in self.groups.items() if not group.within]:
            self.unreserve(number)
        for grant in list(self.grants):
            self.release(grant)
        for number, node in self.nodes.items():
            assert self.shown(0, number) == expected_view(node.emptied())


def largest_gpu_request(account):
    shares = list(account.free_shares.values())
    return shares.count(WHOLE) * WHOLE or max(shares, default=0)


def positive(amounts):
    return {key: units for key, units in amounts.items() if units > 0}


def expected_view(account):
    free = {name: max(account.free[name], 0) for name in account.total}
    return account.total, free, [(d, owned, account.free_shares[d]) for d, owned in account.owned.items()]
