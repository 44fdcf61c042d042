import tempfile

import aliquot
from aliquot import tune
from aliquot.cluster_utils import Cluster
from aliquot.exceptions import GetTimeoutError
from aliquot.util.placement_group import PlacementGroup
from tests.support import SMALL_STORE


def test_a_trial_whose_node_is_lost_goes_on_from_its_checkpoint_on_another():
    def train(config):
        for step in range(1 if tune.get_checkpoint() else 0, 3):
            with tempfile.TemporaryDirectory() as folder:
                saved = None if step else tune.Checkpoint.from_directory(folder)
                tune.report(step=step, node=aliquot.get_runtime_context().get_node_id(), checkpoint=saved)

    class ReplaceNode(tune.Stopper):
        def __call__(self, trial_id, result):
            if result["step"] == 0:
                cluster.remove_node(first, allow_graceful=False)
                cluster.add_node(num_gpus=1, **small)
            return False

        def __reduce__(self):
            return tune.Stopper, ()  # The stored settings cannot hold a cluster.

    small = {"num_cpus": 1, "object_store_memory": SMALL_STORE}
    with Cluster() as cluster:
        cluster.add_node(num_gpus=0, **small)
        first = cluster.add_node(num_gpus=1, **small)
        cluster.connect()

        (trial,) = tune.run(train, resources_per_trial={"gpu": 1}, stop=ReplaceNode(), max_failures=1).trials

    nodes = [result["node"] for result in trial.results]
    assert [result["step"] for result in trial.results] == [0, 1, 2]
    assert nodes[0] != nodes[1] == nodes[2]


def test_a_group_that_loses_its_node_just_as_it_is_placed_is_awaited_again(start, monkeypatch):
    start()
    devices = PlacementGroup.devices

    def lost_once(group, timeout):
        monkeypatch.setattr(PlacementGroup, "devices", devices)
        raise GetTimeoutError

    monkeypatch.setattr(PlacementGroup, "devices", lost_once)

    assert [trial.status for trial in tune.run(lambda config: 1, num_samples=2).trials] == ["TERMINATED"] * 2
