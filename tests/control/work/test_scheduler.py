import random
from collections import Counter

import pytest

from aliquot._control.controller import Controller
from aliquot._control.state.waitlist import Waitlist
from aliquot._control.work import groups, scheduler, workers
from aliquot._core import Ledger
from aliquot._wire import messages
from aliquot._wire.specs import Needs
from tests.control.harness import DRIVER, Rig, amounts

WANTS = [
    *({"CPU": cpus} for cpus in (0.5, 1, 1, 2, 3)),
    *({"CPU": 1, "GPU": gpus} for gpus in (0.3, 0.6, 1, 2)),
    *({"GPU": gpus} for gpus in (0.4, 0.7)),
    *({"CPU": 1, "memory": memory} for memory in (2, 3, 5, 7)),
]
OFFERS = [{"CPU": 2, "GPU": 2, "memory": 8}, {"CPU": 4, "memory": 4}, {"CPU": 3, "GPU": 1, "memory": 8}]


class Churn:
    """A seeded crowd of tasks, actors and groups, too large for its few nodes."""

    def __init__(self, seed):
        controller = Controller()
        controller.state.ledger = Ledger(
            "best_fit"
        )  # The other policy learns at any search, even a vain one.
        self.rng, self.rig = random.Random(seed), Rig(controller, **OFFERS[0])
        self.state = self.rig.state

    def run(self, steps):
        weights = {self.submit: 5, self.create_actor: 2, self.create_group: 2, self.finish: 9, self.block: 4}
        weights |= {self.end_actor: 2, self.remove_group: 2, self.reap: 4, self.cancel: 1, self.wait: 1}
        weights[self.change_nodes] = 0.5
        for step in self.rng.choices(list(weights), list(weights.values()), k=steps):
            step()
        return self.rig.sent

    def pick(self, choices):
        choices = list(choices)
        return self.rng.choice(choices) if choices else None

    def needs(self):
        rng, needs = self.rng, Needs(amounts(**self.rng.choice(WANTS)))
        if rng.random() < 0.25 and (group := self.pick(self.state.groups.values())):
            bundles = rng.choice([(), (rng.randrange(len(group.shapes)),)])
            return needs._replace(group=group.spec.id, bundles=bundles, default_cpu=rng.random() < 0.5)
        node = rng.choice(list(self.state.nodes))
        zone = (("zone", rng.choice("ab")),)
        terms = [
            {"selector": zone},
            {"node": node},
            {"node": node, "soft": True},
            {"spread": True},
            {"near": node},
        ]
        return needs._replace(**rng.choice([{}] * 6 + terms))

    def submit(self):
        callers = [lease.worker.id for lease in self.state.leases.values()]
        self.rig.submit(self.rng.choice([1, 1, 2, 12]), self.rng.choice([DRIVER, *callers[:2]]), self.needs())

    def create_actor(self):
        self.rig.create_actor(self.needs())

    def create_group(self):
        strategy = self.rng.choice(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])
        self.rig.create_group(*[self.rng.choice(WANTS)] * self.rng.randint(1, 3), strategy=strategy)

    def finish(self):
        if lease := self.pick(self.state.leases.values()):
            self.rig.tell(messages.LeaseDone(lease.id, 1, self.rng.random() < 0.2), lease.worker.id)

    def block(self):
        if lease := self.pick(self.state.leases.values()):
            self.rig.tell(messages.Blocked(lease.id, not lease.worker.blocked), lease.worker.id)

    def end_actor(self):
        if actor := self.pick(actor for actor in self.state.actors.values() if not actor.death):
            self.rig.tell(messages.KillActor(actor.spec.id, True))

    def remove_group(self):
        if group := self.pick(self.state.groups.values()):
            self.rig.remove_group(group)

    def reap(self):
        if worker := self.pick(worker for worker in self.state.workers.values() if worker.ending):
            self.rig.exit(worker.id)

    def cancel(self):
        if lane := self.pick(self.state.clients[DRIVER].lanes):
            self.rig.want(lane, 0)

    def wait(self):
        self.rig.wait(2)

    def change_nodes(self):
        others = list(self.state.nodes)[1:]
        if len(others) > self.rng.randrange(3):
            self.rig.report(self.rng.choice(others), messages.NodeLost("it was unplugged"))
        else:
            labels = {"zone": self.rng.choice("ab")}
            self.rig.add_node(f"node-{self.rig.new_id()}", labels, **self.rng.choice(OFFERS))


def with_full_passes(seed, steps):
    """The oracle: no queue is ever set aside, so every pass tries them all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler._Pass, "_set_aside", lambda *_: None)
        return Churn(seed).run(steps)


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 300, 6))])
def test_passes_that_skip_queues_send_exactly_what_full_passes_do(first):
    for seed in range(first, first + 6):
        assert Churn(seed).run(300) == with_full_passes(seed, 300), f"seed {seed}"


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (workers, "_wake_sleepers", lambda *_: None),
        (Waitlist, "wake_all", lambda *_: None),
        (scheduler._Pass, "_useful_supply", lambda self, measure: self._supply(measure, later=False)),
    ],
)
def test_the_oracle_catches_a_queue_that_is_skipped_wrongly(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)

    assert any(Churn(seed).run(300) != with_full_passes(seed, 300) for seed in range(12))


@pytest.fixture
def work(monkeypatch):
    """Counts the queues that are tried, and the searches for a group's place."""
    counts = Counter()

    def count(owner, name, what):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([what]) or original(*args))

    count(scheduler._Pass, "_try", "tries")
    count(groups, "try_reserve", "searches")
    count(groups, "could_reserve_later", "searches")
    return counts


@pytest.mark.parametrize("memory", [10**9, 2500], ids=["short of CPUs", "short of memory"])
def test_tasks_that_each_ask_for_other_memory_cost_a_few_tries_each(work, memory):
    rig = Rig(CPU=2, memory=memory)
    lanes = [rig.submit(CPU=1, memory=2000 - number) for number in range(200)]

    for lane in lanes:
        rig.finish(*rig.leases(lane))

    assert work["tries"] < 8 * len(lanes)


def test_waiting_groups_are_served_in_order_at_a_few_tries_each(work):
    rig = Rig(CPU=2, memory=10**6)
    waiting = [rig.create_group({"CPU": 1}, {"CPU": 1, "memory": number % 100}) for number in range(200)]

    for group in waiting:
        assert group.state.name == "CREATED"
        rig.remove_group(group)

    assert work["tries"] < 4 * len(waiting)


def test_a_search_that_failed_is_repeated_only_after_a_change_that_could_help(work):
    rig = Rig(CPU=4, GPU=3)
    holder = rig.create_actor(GPU=1)
    group = rig.create_group(*[{"CPU": 1, "GPU": 0.6}] * 3)  # The sum is free, but only two fit.
    work.clear()

    for _ in range(3):
        (leased,) = rig.leases(rig.submit(CPU=1))
        rig.block(leased)
        rig.block(leased, False)
        rig.finish(leased)
    assert work["searches"] == 0

    rig.end_actor(holder)
    assert group.state.name == "CREATED"


def test_requests_for_gpus_that_are_free_but_have_no_cpus_are_left_alone_until_their_node_gains(work):
    rig = Rig(CPU=2, GPU=1)
    hogs = rig.leases(rig.submit(2, CPU=1))
    rig.add_node("other", CPU=4)
    lanes = [rig.submit(CPU=1, GPU=hundredths / 100) for hundredths in range(100, 50, -1)]
    work.clear()

    rig.finish(*rig.leases(rig.submit(CPU=1)))
    assert work["tries"] < 5

    rig.finish(hogs[0])
    assert rig.leases(lanes[0])


def test_room_is_held_back_for_the_oldest_request_that_running_tasks_will_let_in():
    rig = Rig(CPU=2)
    first, second = rig.leases(rig.submit(2, CPU=1))
    large, small = rig.submit(CPU=2), rig.submit(CPU=1)

    rig.finish(first)
    assert not rig.leases(small)
    rig.finish(second)

    assert rig.leases(large) and not rig.leases(small)
    assert Counter(end.lease for end in rig.all(messages.EndLease)).most_common(1)[0][1] == 1
