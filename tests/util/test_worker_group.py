import os
import socket
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

import aliquot
from aliquot.cluster_utils import Cluster
from aliquot.exceptions import GetTimeoutError, RayActorError
from aliquot.util import WorkerGroup, WorkerGroupError, actor_death, placement_group, remove_placement_group
from aliquot.util.placement_group import BundleDevices
from aliquot.util.worker_group import _in_rank_order, _rank_variables
from tests.support import SMALL_STORE

EXAMPLE = Path(__file__).parents[2] / "examples" / "worker_group.py"


class Rank:
    def __init__(self, failing_rank=None):
        self.rank = int(os.environ["RANK"])
        if failing_rank is not None:
            self.fail_or_hang(failing_rank)

    def read(self, name):
        return os.environ.get(name)

    def run(self, function):
        return function()

    def fail_or_hang(self, failing_rank):
        if self.rank == failing_rank:
            raise KeyError("bad batch")
        threading.Event().wait()


@pytest.fixture(autouse=True)
def quick_blame(monkeypatch):
    monkeypatch.setattr("aliquot.util.worker_group._FIRST_CAUSE_S", 0)


@pytest.fixture
def bundles(idle_gpus):
    group = placement_group([{"GPU": 1}] * 3)
    yield group
    remove_placement_group(group)


def all_dead(group):
    return all(aliquot.get([actor_death(worker) for worker in group.workers]))


def test_groups_that_share_bundles_have_each_rank_on_one_gpu(bundles):
    trainers, engines = (WorkerGroup(Rank, bundles, num_gpus=0.5) for _ in range(2))

    for group in trainers, engines:
        assert group.call("read", "CUDA_VISIBLE_DEVICES") == ["0", "1", "2"]
        assert group.call("read", "RANK") == group.call("read", "LOCAL_RANK") == ["0", "1", "2"]
        assert group.call_each("read", ["WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]) == [
            "3",
            group.master_addr,
            str(group.master_port),
        ]
    assert trainers.master_port != engines.master_port


def test_with_the_groups_gpus_shown_the_local_rank_is_a_ranks_own_device(bundles):
    group = WorkerGroup(Rank, bundles, num_gpus=1, show_group_gpus=True)

    assert group.call("read", "CUDA_VISIBLE_DEVICES") == ["0,1,2"] * 3
    assert group.call("run", lambda: aliquot.get_runtime_context().get_gpu_positions()) == [[0], [1], [2]]


def test_ranks_go_node_by_node_and_ascend_by_device():
    places = [("b", "10"), ("a", "0"), ("b", "2")]
    placed = [BundleDevices(i, node, node, [gpu], [""]) for i, (node, gpu) in enumerate(places)]

    ordered = _in_rank_order(placed, None)

    assert [place.bundle for place in ordered] == [2, 0, 1]
    variables = _rank_variables(ordered, "b", 1)
    assert [(v["NODE_RANK"], v["LOCAL_RANK"], v["LOCAL_WORLD_SIZE"]) for v in variables] == [
        ("0", "0", "2"),
        ("0", "1", "2"),
        ("1", "0", "1"),
    ]


def test_the_port_is_kept_from_others_and_open_to_rank_0(bundles):
    group = WorkerGroup(Rank, bundles, bundles=[1])
    address = ("127.0.0.1", group.master_port)

    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    assert group.call("run", lambda: socket.create_server(address).getsockname()) == [address]


def test_a_classes_own_options_and_variables_are_kept(bundles):
    decorated = aliquot.remote(num_gpus=0.25, runtime_env={"env_vars": {"MINE": "kept"}})(Rank)
    group = WorkerGroup(decorated, bundles, bundles=[2], name="critic")

    assert [group.call("read", name) for name in ("MINE", "CUDA_VISIBLE_DEVICES")] == [["kept"], ["2"]]
    assert aliquot.get_actor("critic:0") == group.workers[0]


def test_a_rank_that_raises_ends_the_ranks_that_wait_for_it(bundles):
    group = WorkerGroup(Rank, bundles, num_gpus=1)

    with pytest.raises(WorkerGroupError, match="bad batch") as failure:
        group.call("fail_or_hang", 1)

    assert failure.value.rank == 1
    assert isinstance(failure.value.__cause__, KeyError)
    assert all_dead(group)
    with pytest.raises(WorkerGroupError, match="Rank 1 failed"):
        group.call("read", "RANK")


def test_a_rank_that_dies_ends_the_others_with_no_call_in_progress(bundles):
    group = WorkerGroup(Rank, bundles)

    group.workers[2].run.remote(lambda: os._exit(1))

    assert all_dead(group)
    with pytest.raises(WorkerGroupError) as failure:
        group.call("read", "RANK")
    assert failure.value.rank == 2
    assert isinstance(failure.value.__cause__, RayActorError)


def test_a_failed_constructor_frees_every_share(bundles):
    with pytest.raises(WorkerGroupError, match=r"(?s)Rank 2 failed.*bad batch"):
        WorkerGroup(Rank, bundles, kwargs={"failing_rank": 2}, num_gpus=1)

    assert len(WorkerGroup(Rank, bundles, num_gpus=1)) == 3


def test_a_timeout_names_the_late_ranks(bundles):
    with WorkerGroup(Rank, bundles) as group:
        refs = group.submit_each("run", [int, lambda: threading.Event().wait(), int])
        aliquot.get(refs[::2])

        with pytest.raises(GetTimeoutError, match=r"ranks \[1\]"):
            group.gather(refs, timeout=0.01)
    assert all_dead(group)


def test_a_group_ends_when_it_is_dropped(bundles):
    deaths = [actor_death(worker) for worker in WorkerGroup(Rank, bundles, num_gpus=1).workers]

    assert all(aliquot.get(deaths))


@pytest.mark.slow
def test_a_group_spans_nodes_and_ends_when_one_is_lost():
    aliquot.shutdown()
    with Cluster() as cluster:
        nodes = [cluster.add_node(num_cpus=2, num_gpus=2, object_store_memory=SMALL_STORE) for _ in range(2)]
        cluster.connect()
        group = WorkerGroup(Rank, placement_group([{"GPU": 1}] * 4), num_gpus=1)
        assert group.call("read", "LOCAL_RANK") == group.call("read", "CUDA_VISIBLE_DEVICES") == list("0101")
        hanging = group.submit("fail_or_hang", None)

        cluster.remove_node(nodes[1], allow_graceful=False)

        with pytest.raises(WorkerGroupError):
            group.gather(hanging)
        assert all_dead(group)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_the_example_trains_over_torch_distributed():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "the replicas agree: True" in done.stdout
    assert "Rank 1 failed" in done.stdout
