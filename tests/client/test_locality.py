"""Tasks go to their large arguments, and `wait` brings large values here."""

import pytest

import aliquot
from aliquot.cluster_utils import Cluster
from aliquot.exceptions import ObjectLostError
from aliquot.experimental import get_object_locations


@aliquot.remote(resources={"far": 0.1}, max_retries=0)
def make(size):
    return bytes(size)


@aliquot.remote(resources={"far": 0.1}, max_retries=0)
def make_one_by_one(size):
    yield bytes(size)


@aliquot.remote
def where(value):
    return aliquot.get_runtime_context().get_node_id()


def test_a_task_follows_a_large_argument_and_a_value_that_wait_fetched_outlives_its_node():
    aliquot.shutdown()
    with Cluster(initialize_head=True, connect=True, head_node_args={"num_cpus": 2}) as cluster:
        far = cluster.add_node(num_cpus=4, resources={"far": 1})
        left, fetched, stream = make.remote(1 << 20), make.remote(1 << 20), make_one_by_one.remote(1 << 20)

        assert aliquot.get(where.remote(left)) == far.node_id  # Before its argument was ready,
        assert aliquot.get(where.remote(left)) == far.node_id  # and after.
        assert aliquot.wait([left], fetch_local=False) == ([left], [])
        assert aliquot.wait([fetched, stream], num_returns=2) == ([fetched, stream], [])

        refs = [left, fetched, aliquot.put(b"small"), where.options(resources={"nowhere": 1}).remote(0)]
        in_a_task = aliquot.get(aliquot.remote(get_object_locations).remote(refs))
        for found in (get_object_locations(refs), in_a_task):
            places = [found[ref] for ref in refs]
            assert places[0]["node_ids"] == [far.node_id] and places[0]["object_size"] >= 1 << 20
            assert len(places[1]["node_ids"]) == 2
            assert places[2:] == [{"node_ids": [], "object_size": 5}, {"node_ids": [], "object_size": None}]

        cluster.remove_node(far, allow_graceful=False)

        assert aliquot.get([fetched, next(stream)]) == [bytes(1 << 20)] * 2
        assert aliquot.get(where.remote(fetched)) != far.node_id
        assert aliquot.wait([left], timeout=20) == ([left], [])
        with pytest.raises(ObjectLostError):
            aliquot.get(left)
