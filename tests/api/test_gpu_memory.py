from pathlib import Path

import pytest

import aliquot
from aliquot.exceptions import ActorDiedError
from aliquot.util import placement_group, placement_group_table, remove_placement_group
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from aliquot.util.worker_group import WorkerGroup
from tests.support import SMALL_STORE, run_script

GIB = 1 << 30


@pytest.fixture(scope="module", autouse=True)
def _two_cards():
    aliquot.init(num_cpus=4, num_gpus=2, gpu_memory=["24GiB", 80 * GIB], object_store_memory=SMALL_STORE)
    yield
    aliquot.shutdown()


def held():
    context = aliquot.get_runtime_context()
    return aliquot.get_gpu_ids(), context.get_assigned_resources()["GPU"], context.get_gpu_memory_budget()


class Model:
    def held(self):
        return held()


def within(group, index):
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index), "num_cpus": 0}


def test_a_task_in_bytes_gets_a_share_of_a_card_that_is_large_enough():
    task = aliquot.remote(num_gpus=1)(held).options(gpu_memory="40 GiB")

    assert aliquot.get(task.remote()) == ([1], 0.5, 40 * GIB)


def test_num_gpus_replaces_an_earlier_gpu_memory():
    task = aliquot.remote(gpu_memory="70GiB")(held).options(num_gpus=2)

    assert aliquot.get(task.remote())[:2] == ([0, 1], 2)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"gpu_memory": "lots"}, ValueError, "not a size"),
        ({"gpu_memory": "-1GiB"}, ValueError, "not a size"),
        ({"gpu_memory": 20}, ValueError, "only 20 byte"),
        ({"gpu_memory": 0.5}, ValueError, "use num_gpus"),
        ({"gpu_memory": -GIB}, ValueError, "gpu_memory"),
        ({"gpu_memory": float("nan")}, ValueError, "gpu_memory"),
        ({"gpu_memory": "99999999TiB"}, ValueError, "largest amount"),
        ({"gpu_memory": True}, TypeError, "number of bytes"),
        ({"gpu_memory": ["1GiB"]}, TypeError, "number of bytes"),
        ({"gpu_memory": "1GiB", "num_gpus": 1}, ValueError, "Both num_gpus= and gpu_memory="),
        ({"resources": {"GPU memory": 1}}, ValueError, "Use gpu_memory="),
    ],
)
def test_a_bad_size_is_refused_by_name(options, error, complaint):
    with pytest.raises(error, match=complaint):
        aliquot.remote(**options)(held)


def test_a_worker_group_shares_bundles_that_were_reserved_in_bytes():
    group = placement_group([{"gpu_memory": "40GiB"}] * 2)

    with WorkerGroup(aliquot.remote(Model), group, gpu_memory="20GiB", num_cpus=0) as ranks:
        assert ranks.call("held") == [([1], 0.25, 20 * GIB)] * 2
    assert group.bundle_specs == [{"gpu_memory": 40 * GIB}] * 2
    with pytest.raises(ValueError, match=r"\{gpu_memory: 50 GiB\}, but bundle 0 holds only \{gpu_memory: 40"):
        aliquot.remote(held).options(gpu_memory="50GiB", **within(group, 0)).remote()
    remove_placement_group(group)


def test_a_group_gains_and_loses_bundles_while_the_rest_keep_their_devices():
    group, model = placement_group([{"gpu_memory": "20GiB"}]), aliquot.remote(gpu_memory="20GiB")(Model)
    first = model.options(**within(group, 0)).remote()
    aliquot.get(first.held.remote())

    assert group.add_bundles([{"gpu_memory": "60GiB"}]) == [1]
    second = model.options(**within(group, 1)).remote()
    before = aliquot.get(second.held.remote())
    group.remove_bundles([0])

    with pytest.raises(ActorDiedError, match="bundle 0 was removed"):
        aliquot.get(first.held.remote())
    with pytest.raises(ValueError, match="bundle 0, which was removed"):
        model.options(**within(group, 0)).remote()
    with pytest.raises(ValueError, match="none left"):
        group.remove_bundles([1])
    assert aliquot.get(second.held.remote()) == before == ([1], 0.25, 20 * GIB)
    assert group.bundle_indices == list(placement_group_table(group)["bundles"]) == [1]
    assert [place.bundle for place in group.devices()] == [1]
    remove_placement_group(group)


def test_the_example_serves_three_models_on_two_cards(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "three_models.py"

    done = run_script(tmp_path, example.read_text())

    assert done.stdout.splitlines()[:3] == [
        "chat-32b has 66 GiB, which is 0.825 of GPU 1",
        "code-7b has 18 GiB, which is 0.75 of GPU 0",
        "embed-4b has 10 GiB, which is 0.125 of GPU 1",
    ], done.stderr
    assert "GPU 0 has 6 GiB free and GPU 1 has 4 GiB free" in " ".join(done.stdout.split())
