import numpy as np
import pytest

import aliquot
from aliquot.dag import InputNode, MultiOutputNode
from aliquot.exceptions import ActorDiedError


@aliquot.remote(num_cpus=0)
class Stage:
    def add_one(self, value):
        return value + 1


@pytest.mark.slow
def test_a_compiled_graph_spans_nodes_and_reports_the_loss_of_one(cluster):
    nodes = [cluster.add_node(num_cpus=1, resources={name: 2}) for name in "ab"]
    first, second, third = (Stage.options(resources={name: 1}).remote() for name in "aba")
    shared = first.add_one.bind(InputNode())
    graph = MultiOutputNode([third.add_one.bind(second.add_one.bind(shared)), shared])
    compiled = graph.experimental_compile()

    for size in (1, 500_000):
        assert [set(each) for each in aliquot.get(compiled.execute(np.zeros(size)))] == [{3}, {1}]
    cluster.remove_node(nodes[1], allow_graceful=False)
    with pytest.raises(ActorDiedError, match="node"):
        compiled.execute(0)[0].get(timeout=60)
