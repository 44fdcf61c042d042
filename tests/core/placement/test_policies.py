import random

import pytest

from aliquot._core import Ledger
from tests.core.books import Books


def show(books, **amounts):
    """Let the ledger see some requests, and leave it as it was."""
    for _ in range(16):
        books.release(books.grant(**amounts))


def test_an_unknown_policy_is_refused_by_name():
    with pytest.raises(ValueError, match=r"'fastest'.*least_stranding or best_fit"):
        Ledger("fastest")


@pytest.mark.parametrize(("policy", "node"), [("best_fit", 0), ("least_stranding", 1)])
def test_the_default_policy_does_not_leave_gpus_without_cpus(policy, node):
    books = Books({"CPU": 8, "GPU": 2}, {"CPU": 32, "GPU": 2}, policy=policy)
    show(books, CPU=4, GPU=1)

    assert books.grant_node(books.grant(CPU=8, GPU=1)) == node


def test_cpu_work_takes_the_cpus_that_gpu_work_will_not_need():
    books = Books({"CPU": 32, "GPU": 8}, {"CPU": 32, "GPU": 1})
    show(books, CPU=4, GPU=1)

    assert [books.grant_node(books.grant(CPU=7)) for _ in range(4)] == [1, 1, 1, 1]


def test_cpu_work_still_spreads_over_gpu_nodes_with_cpus_to_spare():
    books = Books(*[{"CPU": 32, "GPU": 1}] * 3)
    show(books, CPU=4, GPU=1)

    assert [books.grant_node(books.grant(CPU=1)) for _ in range(6)] == [0, 1, 2] * 2


def test_the_gap_that_is_left_suits_the_requests_seen_lately():
    books = Books({"GPU": 1}, {"GPU": 1})
    books.grant(GPU=0.5, nodes=[0])
    books.grant(GPU=0.3, nodes=[1])

    def node_for_a_fifth():
        grant = books.grant(GPU=0.2)
        node = books.grant_node(grant)
        books.release(grant)
        return node

    for usual, node in [(0.5, 1), (0.7, 0)]:
        for _ in range(2_000 if node == 0 else 100):  # Enough to forget the earlier size.
            show(books, GPU=usual)
        assert node_for_a_fifth() == node


def test_cpu_work_that_must_strand_gpus_keeps_the_emptier_node_whole():
    books = Books({"CPU": 32, "GPU": 8}, {"CPU": 32, "GPU": 8})
    show(books, CPU=4, GPU=1)

    assert len({books.grant_node(books.grant(CPU=4)) for _ in range(4)}) == 1


def test_more_sizes_than_the_policy_remembers_are_all_placed():
    books = Books(*[{"CPU": 1_000, "GPU": 2_000}] * 2)

    for size in range(1, 600):
        books.release(books.grant(CPU=size, GPU=size / 1_000 if size % 2 else 3 * size))

    assert books.free(0) == books.free(1) == {"CPU": 1_000, "GPU": 2_000}


def test_the_default_policy_allocates_more_of_a_mixed_cluster_than_best_fit():
    kinds = [{"CPU": 3, "GPU": 0.8}, {"CPU": 12, "GPU": 0.45}, {"CPU": 12, "GPU": 1}, {"CPU": 24}]
    requests = random.Random(0).choices(kinds, [3, 2, 6, 1], k=1_000)
    idle = {}
    for policy in ("best_fit", "least_stranding"):
        books = Books(*[{"CPU": 96, "GPU": 8}, {"CPU": 64, "GPU": 2}] * 50, policy=policy)
        for request in requests:
            books.grant(**request)
        idle[policy] = sum(books.free(node)["GPU"] for node in range(100))

    assert idle["least_stranding"] < idle["best_fit"]
