import random

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.core.books import units
from tests.core.model import Request
from tests.core.twin import Twin, positive

POLICIES = ["least_stranding", "best_fit"]
STRATEGIES = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]
NODES = [
    positive(units({"CPU": cpu, "GPU": gpu, "disk": disk}))
    for cpu in (4, 2, 0)
    for gpu in (2, 4, 1, 0)
    for disk in (2, 0)
]
AMOUNTS = [
    positive(units({"CPU": cpu, "GPU": gpu, "disk": disk}))
    for disk in (0, 0, 0, 1)
    for cpu in (0, 1, 0.5)
    for gpu in (0.5, 1, 0, 0, 0.2, 0.3, 0.6, 2)
]
BUNDLES = [amounts for amounts in AMOUNTS if amounts]  # An empty one stands for a removed bundle.
NODE_SETS = [None] * 6 + [frozenset({0, 1}), frozenset(range(1, 100, 2))]

requests = st.builds(Request, st.sampled_from(AMOUNTS), st.booleans(), st.sampled_from(NODE_SETS))
bundle_requests = st.builds(Request, st.sampled_from(BUNDLES), st.just(False), st.sampled_from(NODE_SETS))
runs_of_bundles = st.lists(st.tuples(bundle_requests, st.integers(1, 3)), min_size=1, max_size=3)
bundles = runs_of_bundles.map(lambda runs: [request for request, count in runs for _ in range(count)][:4])
strategies = st.sampled_from(STRATEGIES)
picks = st.integers(0, 59)


def pick(options, number):
    options = list(options)
    return options[number % len(options)]


class LedgerMachine(RuleBasedStateMachine):
    twin = None

    @initialize(
        policy=st.sampled_from(POLICIES), nodes=st.lists(st.sampled_from(NODES), min_size=2, max_size=3)
    )
    def start(self, policy, nodes):
        self.twin = Twin(policy)
        for amounts in nodes:
            self.twin.add_node(amounts)

    def group(self, number):
        return pick([*reversed(self.twin.groups), 0], number)

    def target(self, group, index):
        group = self.group(group)
        return group, pick([*self.twin.members(group), -1], index) if group else -1

    def some_grants(self, numbers):
        return list({pick(self.twin.grants, number): None for number in numbers if self.twin.grants})

    @precondition(lambda self: len(self.twin.nodes) < 4)
    @rule(amounts=st.sampled_from(NODES))
    def add_node(self, amounts):
        self.twin.add_node(amounts)

    @precondition(lambda self: self.twin.nodes)
    @rule(node=picks)
    def remove_node(self, node):
        self.twin.remove_node(pick(self.twin.nodes, node))

    @rule(request=requests, group=picks, count=st.integers(1, 3), prefer=st.integers(-1, 3))
    def grant_anywhere(self, request, group, count, prefer):
        for _ in range(count):
            self.twin.grant(request, self.group(group), -1, prefer)

    @precondition(lambda self: self.twin.groups)
    @rule(group=picks, index=picks, wildcard_first=st.booleans())
    def grant_a_whole_bundle(self, group, index, wildcard_first):
        group = pick(self.twin.groups, group)
        index, bundle = pick(self.twin.members(group).items(), index)
        if wildcard_first:
            self.twin.grant(bundle.request, group)
        self.twin.grant(bundle.request, group, index)

    @rule(request=requests, group=picks, index=picks)
    def grant_by_index(self, request, group, index):
        self.twin.grant(request, *self.target(group, index))

    @precondition(lambda self: self.twin.grants)
    @rule(grant=picks)
    def release(self, grant):
        self.twin.release(pick(self.twin.grants, grant))

    @precondition(lambda self: self.twin.grants)
    @rule(grant=picks, lent=st.booleans())
    def lend_or_reclaim(self, grant, lent):
        self.twin.set_lent(pick(self.twin.grants, grant), lent)

    @precondition(lambda self: self.twin.grants)
    @rule(grant=picks, expected=st.booleans())
    def expect_end(self, grant, expected):
        self.twin.expect_end(pick(self.twin.grants, grant), expected)

    @rule(request=requests, group=picks, index=picks, ending=st.lists(picks))
    def foresee(self, request, group, index, ending):
        self.twin.foresee(request, *self.target(group, index), self.some_grants(ending))

    @rule(bundles=bundles, strategy=strategies, within=picks, ending=st.none() | st.lists(picks))
    def reserve(self, bundles, strategy, within, ending):
        self.twin.could_reserve(bundles, strategy, self.group(within), ending and self.some_grants(ending))
        self.twin.reserve(bundles, strategy, self.group(within))

    @precondition(lambda self: self.twin.groups)
    @rule(group=picks, action=st.sampled_from(["repair", "repair", "pin", "unreserve"]))
    def change_group(self, group, action):
        getattr(self.twin, action)(pick(self.twin.groups, group))

    @invariant()
    def amounts_are_conserved_and_no_device_is_over_one(self):
        self.twin.check()

    def teardown(self):
        if self.twin:
            self.twin.give_everything_back()


TestTheLedgerAgreesWithTheModel = LedgerMachine.TestCase
TestTheLedgerAgreesWithTheModel.settings = settings(
    max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def churn(twin, rng):
    """One random step among enough nodes and bundles that searches are ranked, not scanned."""
    request = Request(rng.choice(AMOUNTS[:24]), False, rng.choice(NODE_SETS))
    group = rng.choice([0, *twin.groups])
    roll = rng.random()
    if roll < 0.6 or not twin.grants:
        index = rng.choice(list(twin.members(group))) if group and rng.random() < 0.05 else -1
        twin.grant(request, group, index, rng.choice([-1, -1, *list(twin.nodes)[:2]]))
    elif roll < 0.85:
        twin.release(rng.choice(list(twin.grants)))
    elif roll < 0.92:
        twin.expect_end(rng.choice(list(twin.grants)), rng.random() < 0.8)
        twin.set_lent(rng.choice(list(twin.grants)), rng.random() < 0.5)
    elif roll < 0.99:
        twin.foresee(request, group, -1, rng.sample(list(twin.grants), min(len(twin.grants), 10)))
    else:
        twin.remove_node(rng.choice(list(twin.nodes)))
        twin.add_node(NODES[2])
        for number in twin.groups:
            twin.repair(number)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))])
def test_ranked_searches_agree_with_the_model(policy, seed):
    rng = random.Random(seed)
    twin = Twin(policy)
    for amounts in [NODES[2]] * 10 + rng.choices(NODES, k=30):
        twin.add_node(amounts)
    twin.reserve([Request(units({"CPU": 1, "GPU": 1}))] * 30, "PACK")
    assert twin.groups

    for step in range(2_000):
        churn(twin, rng)
        if step % 50 == 0:
            twin.check()
    twin.give_everything_back()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 20))])
def test_a_small_group_is_reserved_exactly_when_some_placement_exists(seed):
    rng = random.Random(seed)
    for _ in range(150):
        twin = Twin("best_fit")
        for amounts in rng.choices([NODES[0], NODES[4], NODES[8], NODES[13]], k=rng.randint(1, 3)):
            twin.add_node(amounts)
        for _ in range(3):
            twin.grant(Request(rng.choice(AMOUNTS)))
        kinds = [Request(rng.choice(BUNDLES), False, rng.choice(NODE_SETS)) for _ in range(3)]
        twin.reserve(rng.choices(kinds, k=rng.randint(3, 6)), rng.choice(STRATEGIES))
        twin.check()
