import os

import pytest

import aliquot
from aliquot.autoscaler.sdk import demand, request_resources
from aliquot.exceptions import GetTimeoutError, RayError, TaskUnschedulableError
from aliquot.util import get_current_placement_group, placement_group_table, remove_placement_group
from aliquot.util.placement_group import PlacementGroupSchedulingStrategy as InGroup
from aliquot.util.placement_group import get_placement_group, placement_group
from aliquot.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tests.support import eventually


@pytest.fixture(autouse=True)
def whole_node(runtime):
    """Each test starts with everything free, since device numbers depend on it."""
    eventually(lambda: [aliquot.available_resources().get(name) for name in ("CPU", "GPU")] == [4, 4])
    yield
    for id, table in placement_group_table().items():
        if table["state"] != "REMOVED":
            remove_placement_group(next(group for group in made if group.id.hex() == id))


made = []


def reserve(bundles, **options):
    made.append(placement_group(bundles, **options))
    return made[-1]


def visible():
    return os.environ["CUDA_VISIBLE_DEVICES"]


@aliquot.remote(num_cpus=0)
def call(function):
    return function()


@aliquot.remote
class Holder:
    def call(self, function=visible):
        return function()


def holder(group, index=-1, **options):
    return Holder.options(scheduling_strategy=InGroup(group, index), **options).remote()


def devices_of(actors):
    return aliquot.get([actor.call.remote() for actor in actors], timeout=30)


def test_half_gpu_tasks_run_on_their_bundles_gpus():
    group = reserve([{"GPU": 1}] * 4, strategy="SPREAD")
    tasks = [
        call.options(num_gpus=0.5, scheduling_strategy=InGroup(group, i)).remote(visible) for i in range(4)
    ]
    assert aliquot.get(tasks) == ["0", "1", "2", "3"]


def test_two_sets_of_half_gpu_actors_share_each_gpu_rank_by_rank():
    group = reserve([{"GPU": 1, "CPU": 1}] * 4)
    actors = [holder(group, i % 4, num_gpus=0.5, num_cpus=0.5) for i in range(8)]
    assert devices_of(actors) == ["0", "1", "2", "3"] * 2


def test_two_groups_get_two_gpus():
    groups = [reserve([{"GPU": 1}]) for _ in range(2)]
    assert aliquot.get([call.options(num_gpus=1, placement_group=g).remote(visible) for g in groups]) == [
        "0",
        "1",
    ]


@pytest.mark.parametrize("index", [0, 1])
def test_an_indexed_actor_runs_after_a_wildcard_one_whichever_bundle_that_took(index):
    group = reserve([{"GPU": 1}] * 2)
    anywhere = holder(group, num_gpus=1)  # Its default CPU is not demanded of a bundle without one.
    devices_of([anywhere])
    indexed = Holder.options(num_gpus=1, scheduling_strategy=InGroup(group, bundle_index=index)).remote()
    assert sorted(devices_of([anywhere, indexed])) == ["0", "1"]


def test_a_bundle_that_the_program_has_seen_keeps_its_index():
    group = reserve([{"GPU": 1}] * 2)
    anywhere = holder(group, num_gpus=1)
    taken = int(devices_of([anywhere])[0])
    assert [place.gpu_ids for place in group.devices()] == [["0"], ["1"]]
    indexed = holder(group, taken, num_gpus=1)
    waiting = indexed.call.remote()
    assert aliquot.wait([waiting], timeout=0.2)[0] == []
    aliquot.kill(anywhere)
    assert aliquot.get(waiting, timeout=30) == str(taken)


def test_resource_ids_name_the_group_and_only_an_index_that_was_asked_for():
    group = reserve([{"CPU": 2, "GPU": 1}] * 2)
    id = group.id.hex()
    indexed = aliquot.get(holder(group, 1, num_cpus=2, num_gpus=1).call.remote(aliquot.get_resource_ids))
    assert indexed == {
        f"CPU_group_{id}": [(0, 2.0)],
        f"CPU_group_1_{id}": [(0, 2.0)],
        f"GPU_group_{id}": [(1, 1.0)],
        f"GPU_group_1_{id}": [(1, 1.0)],
    }
    wildcard = call.options(num_gpus=0.5, placement_group=group).remote(aliquot.get_resource_ids)
    assert list(aliquot.get(wildcard)) == [f"GPU_group_{id}"]


def test_the_groups_names_show_one_ledger():
    group = reserve([{"GPU": 1}] * 2)
    actor, id = holder(group, 1, num_gpus=0.25), group.id.hex()
    devices_of([actor])
    free = {name: amount for name, amount in aliquot.available_resources().items() if "GPU" in name}
    assert free == {"GPU": 2, f"GPU_group_{id}": 1.75, f"GPU_group_0_{id}": 1, f"GPU_group_1_{id}": 0.75}
    assert aliquot.cluster_resources()["GPU"] == aliquot.nodes()[0]["Resources"]["GPU"] == 4


def test_a_group_describes_itself_anywhere():
    group = reserve([{"GPU": 0.5}, {"CPU": 1}], name="pair")
    assert aliquot.get(group.ready()) == group == get_placement_group("pair")
    inside = call.options(placement_group=group).remote(lambda: get_current_placement_group().bundle_specs)
    assert aliquot.get(inside) == [{"GPU": 0.5}, {"CPU": 1}]
    table, node = placement_group_table(group), aliquot.nodes()[0]["NodeID"]
    assert (table["state"], table["bundles_to_node_id"]) == ("CREATED", {0: node, 1: node})
    assert group.devices()[0] == (0, node, "127.0.0.1", ["0"], group.devices()[0].gpu_uuids)
    assert get_current_placement_group() is None


@pytest.mark.parametrize(
    ("index", "options", "text"),
    [
        (-1, {"num_gpus": 2}, "no bundle of its group"),
        (0, {"num_gpus": 1}, r"bundle 0 holds only \{GPU: 0.5\}"),
        (2, {"num_gpus": 0.5}, "only bundles 0 to 1"),
        (1, {"num_cpus": 1}, "bundle 1 holds only"),
    ],
)
def test_what_no_bundle_could_hold_is_refused_at_once(index, options, text):
    with pytest.raises(ValueError, match=text):
        holder(reserve([{"GPU": 0.5}, {"GPU": 1}]), index, **options)


@pytest.mark.parametrize("bundles", [[], [{}], [{"GPU": 0}], [{"GPU": 1.5}], [{"CPU": -1}], [3], {"GPU": 1}])
def test_a_group_that_makes_no_sense_is_refused(bundles):
    with pytest.raises(ValueError, match=r"[Bb]undle"):
        placement_group(bundles)


def test_a_group_that_does_not_fit_reserves_nothing_until_it_does():
    first, second = reserve([{"GPU": 1}] * 3), reserve([{"GPU": 1}] * 2)
    assert first.wait() and not second.wait(0.05)
    with pytest.raises(GetTimeoutError):
        second.devices(timeout=0.01)
    assert aliquot.available_resources()["GPU"] == 1
    remove_placement_group(first)
    assert second.wait()
    with pytest.raises(RayError, match="removed"):
        aliquot.get(call.options(placement_group=first).remote(int))


@pytest.mark.parametrize(("captures", "child_gpu"), [(True, "0"), (False, "1")])
def test_children_join_the_group_only_when_captured(captures, child_gpu):
    strategy = InGroup(reserve([{"GPU": 1}]), placement_group_capture_child_tasks=captures)
    parent = call.options(num_gpus=0.5, scheduling_strategy=strategy)
    assert (
        aliquot.get(parent.remote(lambda: aliquot.get(call.options(num_gpus=0.5).remote(visible))))
        == child_gpu
    )


def test_an_actor_that_spans_bundles_is_charged_on_each():
    group = reserve([{"GPU": 1}] * 4)
    engine = Holder.options(num_gpus=1, scheduling_strategy=InGroup(group, bundle_indices=[1, 2])).remote()
    assert devices_of([engine]) == ["1,2"]
    free = aliquot.available_resources()
    assert [free[f"GPU_group_{i}_{group.id.hex()}"] for i in range(4)] == [1, 0.5, 0.5, 1]


def test_an_actor_can_see_its_groups_gpus_while_it_is_charged_for_one():
    reserve([{"GPU": 1}]).wait()
    actor = holder(reserve([{"GPU": 1}] * 3), 1, num_gpus=1, show_group_gpus=True)
    seen = actor.call.remote(
        lambda: (visible(), aliquot.get_gpu_ids(), aliquot.get_runtime_context().get_gpu_positions())
    )
    assert aliquot.get(seen) == ("1,2,3", [2], [1])


def test_work_without_a_gpu_sees_none_unless_it_asks():
    assert aliquot.get(call.remote(visible)) == ""
    with_list = {"runtime_env": {"env_vars": {"CUDA_VISIBLE_DEVICES": "2"}}}
    assert aliquot.get(call.options(**with_list).remote(visible)) == "2"
    with pytest.raises(ValueError, match="NOSET"):
        call.options(num_gpus=1, **with_list).remote(visible)


def test_omp_num_threads_follows_the_grant():
    threads = [call.options(num_cpus=n).remote(lambda: os.environ["OMP_NUM_THREADS"]) for n in (0, 1.5, 3)]
    assert aliquot.get(threads) == ["1", "1", "3"]


def test_hard_affinity_to_a_missing_node_fails_and_soft_does_not():
    hard, soft = (NodeAffinitySchedulingStrategy("ab" * 28, soft) for soft in (False, True))
    with pytest.raises(TaskUnschedulableError, match="not in the cluster"):
        aliquot.get(call.options(scheduling_strategy=hard).remote(int))
    assert aliquot.get(call.options(scheduling_strategy=soft).remote(int)) == 0


@pytest.mark.parametrize("request_first", [False, True])
def test_demand_keeps_waiting_work_apart_from_the_request_and_forgets_a_killed_actor(request_first):
    full, small = Holder.options(num_cpus=4).remote(), [{"CPU": 0.1}] * 2
    if request_first:
        request_resources(bundles=small)
    waiting = Holder.options(num_cpus=0.2).remote()
    if not request_first:
        request_resources(bundles=small)
    assert (demand().waiting, demand().requested) == ([{"CPU": 0.2}], small)
    aliquot.kill(waiting)
    assert (demand().waiting, demand().requested) == ([], small)
    request_resources(bundles=[])
    assert demand().requested == []
    aliquot.kill(full)


def test_a_reserved_group_says_so_however_short_the_wait():
    group = reserve([{"CPU": 1}])
    assert group.wait(None)

    assert all(group.wait(0) and group.devices(timeout=0) for _ in range(200))


@pytest.mark.parametrize(
    "option", [{"placement_group_bundle_index": 1}, {"placement_group_capture_child_tasks": True}]
)
def test_an_older_group_option_beside_a_strategy_is_refused_not_dropped(option):
    strategy = InGroup(reserve([{"CPU": 1}] * 2))

    with pytest.raises(ValueError, match=next(iter(option))):
        call.options(scheduling_strategy=strategy, **option).remote(visible)
