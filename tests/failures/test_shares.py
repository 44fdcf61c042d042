"""Shares that add up only on paper, and devices that must stay where they were given."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import aliquot
from aliquot.util import placement_group, remove_placement_group
from tests.failures.work import Host, call, devices, get, wait_until_whole, within


@pytest.fixture
def place(start, monkeypatch):
    """Starts an actor with a share of the GPUs 5 and 2, and returns it with a call for its devices."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    start(num_gpus=2)

    def place(share, **options):
        actor = Host.options(num_cpus=0, num_gpus=share, **options).remote()
        return actor, actor.call.remote(devices)

    return place


def is_waiting(ref):
    get(Host.remote().call.remote(devices))  # A later actor has had the time to start and answer.
    return not aliquot.wait([ref], timeout=0)[0]


def test_decimal_shares_fill_a_device_exactly_and_leftovers_do_not_add_up(place):
    held = [place(share) for share in (0.57, 0.43, 0.0001, 0.6)]
    assert get([seen for _, seen in held]) == ["5", "5", "2", "2"]

    aliquot.kill(held[1][0])
    late, small = place(0.5), place(0.39)
    assert get(small[1]) == "2"
    assert is_waiting(late[1])

    aliquot.kill(held[0][0])
    assert get(late[1]) == "5"


def test_small_bundles_on_one_device_do_not_merge_for_a_large_request(place):
    group = placement_group([{"GPU": 0.9}, {"GPU": 0.45}, {"GPU": 0.45}, {"CPU": 1}])
    first, second = place(0.9, **within(group)), place(0.9, **within(group))

    assert get(first[1]) == "5"
    assert is_waiting(second[1])
    assert get(call.options(**within(group, 3)).remote(devices)) == ""
    aliquot.kill(first[0])
    assert get(second[1]) == "5"


def test_a_kept_worker_has_its_devices_before_any_user_code_and_for_life(place):
    class DevicesWhenLoaded:
        def __reduce__(self):
            return devices, ()

    at_load = DevicesWhenLoaded()
    look = aliquot.remote(max_calls=0)(lambda: (os.getpid(), at_load, devices()))

    seen = [get(look.options(num_gpus=count).remote()) for count in (0, 1, 2, 1, 0)]

    assert [(then, now) for _, then, now in seen] == [(ids, ids) for ids in ("", "5", "5,2", "5", "")]
    assert len({pid for pid, _, _ in seen}) == len({(pid, now) for pid, _, now in seen})


def test_equal_bundles_take_devices_in_numeric_order_past_ten(start):
    start(num_gpus=16)
    group = placement_group([{"GPU": 1}] * 16)

    seen = [call.options(num_gpus=1, **within(group, index)).remote(devices) for index in (15, 2, 10)]

    assert get(seen) == ["15", "2", "10"]


def test_a_churn_of_tasks_actors_and_groups_never_fills_a_device_past_one(place):
    def occupy():
        began = time.monotonic()
        time.sleep(0.02)
        return devices(), began, time.monotonic()

    def job(seed):
        rng = random.Random(seed)
        share = rng.choice((0.25, 1 / 3, 0.57, 1))
        group = placement_group([{"GPU": share}]) if rng.random() < 0.4 else None
        options = {"num_cpus": 0, "num_gpus": share, **(within(group) if group else {})}
        remote = Host.options(**options).remote().call if rng.random() < 0.5 else call.options(**options)
        span = get(remote.remote(occupy))
        if group:
            remove_placement_group(group)
        return share, *span

    with ThreadPoolExecutor(8) as pool:
        spans = list(pool.map(job, range(40)))

    for _, device, at, _ in spans:
        assert sum(share for share, on, began, end in spans if on == device and began <= at < end) <= 1 + 1e-9
    wait_until_whole()
