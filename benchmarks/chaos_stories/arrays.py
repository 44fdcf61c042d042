"""Stories of arrays that are kept while the store is reused: plainly, in a fork, and in garbage."""

import gc
import random
from pathlib import Path

import aliquot
from chaos_stories.checks import (
    Held,
    check_all,
    count_to,
    expect,
    fork_checker,
    get,
    numbers_from,
    receive,
    reuse_free_room,
)


def kept_arrays(rng: random.Random, folder: Path) -> int:
    held = [receive(rng) for _ in range(10)]
    if rng.random() < 0.1:
        store = aliquot.cluster_resources()["object_store_memory"]
        held += [receive(rng, int(store) // 8 // 15) for _ in range(20)]  # A third more than it holds.
    for _ in range(20):
        place = rng.randrange(len(held))
        held[place].check()
        held[place] = receive(rng)
    return 20 + check_all(held)


def forked_reader(rng: random.Random, folder: Path) -> int:
    held = [receive(rng) for _ in range(6)]
    finish = fork_checker(held)
    try:
        held.clear()
        return 6 + reuse_free_room(rng)
    finally:
        finish()


class Finalized:
    """Cyclic garbage, whose finalizer calls `get` wherever the collector happens to run."""

    def __init__(self, rng: random.Random, outcomes: list[BaseException | None]) -> None:
        self.held, self.first = receive(rng), rng.getrandbits(60)
        self.reference = aliquot.put(numbers_from(self.first, 20_000))
        self.outcomes, self.cycle = outcomes, self

    def __del__(self) -> None:
        try:
            check_all([self.held, Held(get(self.reference), self.first, 20_000)])
        except BaseException as error:
            self.outcomes.append(error)
        else:
            self.outcomes.append(None)


def finalizers_during_a_stream(rng: random.Random, folder: Path) -> int:
    outcomes: list[BaseException | None] = []
    items = []
    for item in count_to.remote(200):
        items.append(get(item))
        if len(items) % 20 == 0:
            Finalized(rng, outcomes)
    while len(outcomes) < 10:  # A collection that another thread has begun makes this one do nothing.
        gc.collect()
    expect(items, list(range(200)))
    expect(outcomes, [None] * 10)
    return len(items) + 2 * len(outcomes)
