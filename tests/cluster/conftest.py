import pytest

import aliquot
from aliquot.cluster_utils import Cluster
from tests.cluster.machines import Machine


@pytest.fixture(scope="module")
def three_nodes():
    """A head with no CPU, and nodes `a` and `b` with two CPUs and two GPUs each."""
    aliquot.shutdown()
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) as cluster:
        cluster.a, cluster.b = (
            cluster.add_node(num_cpus=2, num_gpus=2, resources={name: 9}, labels={"zone": name})
            for name in "ab"
        )
        cluster.connect(namespace="shared")
        yield cluster


@pytest.fixture
def cluster(request):
    """A head with no CPU. An indirect parameter gives it more options."""
    aliquot.shutdown()
    options = {"num_cpus": 0, **getattr(request, "param", {})}
    with Cluster(initialize_head=True, connect=True, head_node_args=options) as cluster:
        yield cluster


@pytest.fixture
def here(tmp_path):
    machine = Machine("here", tmp_path)
    yield machine
    machine.close()


@pytest.fixture
def there(here, tmp_path):
    """Linked to `here`, whose folder it cannot see."""
    machine = Machine("there", tmp_path, beside=here)
    try:
        here.link_to(machine)
        machine.hide(here.folder)
        here.hide(machine.folder)
        yield machine
    finally:
        machine.close()
