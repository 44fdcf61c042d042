import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import ray
import ray.data
from common import NODES, STORE_BYTES, cluster, here, story, story_of_two_nodes, tell_stories, until
from ray._private.internal_api import (
    get_local_ongoing_lineage_reconstruction_tasks,
    get_memory_info_reply,
    get_state_from_address,
)
from ray.util import state

ROWS = 600


def numbers():
    return ray.data.range(ROWS, override_num_blocks=6)


def ids(dataset):
    return [row["id"] for row in dataset.take_all()]


@story
def files_come_back_as_they_were_written():
    with tempfile.TemporaryDirectory() as folder:
        numbers().map(lambda row: {**row, "word": f"é,{row['id']}"}).write_parquet(f"{folder}/parquet")
        ray.data.read_parquet(f"{folder}/parquet").write_csv(f"{folder}/csv")
        rows = ray.data.read_csv(f"{folder}/csv").take_all()
    assert {row["id"]: row["word"] for row in rows} == {id: f"é,{id}" for id in range(ROWS)}


@story
def a_pool_of_actors_shares_gpus():
    class Model:
        def __call__(self, batch):
            held = ray.get_runtime_context().get_assigned_resources()["GPU"]
            listed = state.get_actor(ray.get_runtime_context().get_actor_id()).class_name
            place = f"{here()} {os.environ['CUDA_VISIBLE_DEVICES']}"
            return {name: [value] * len(batch["id"]) for name, value in locals().items() if name in columns}

    columns = ("held", "listed", "place")
    pool = ray.data.ActorPoolStrategy(size=4)
    rows = numbers().map_batches(Model, batch_size=50, num_gpus=0.5, num_cpus=0, compute=pool).take_all()
    assert len(rows) == ROWS
    assert {(row["held"], row["listed"]) for row in rows} == {(0.5, "MapWorker(MapBatches(Model))")}
    assert len({row["place"] for row in rows}) <= 2


@story
def rows_are_shuffled_sorted_and_grouped():
    shuffled = numbers().random_shuffle(seed=1).materialize()
    assert ids(shuffled) != list(range(ROWS))
    assert ids(shuffled.sort("id")) == list(range(ROWS))
    sums = shuffled.map(lambda row: {**row, "key": row["id"] % 3}).groupby("key").sum("id").take_all()
    assert {row["key"]: row["sum(id)"] for row in sums} == {key: sum(range(key, ROWS, 3)) for key in range(3)}


@story
def a_split_gives_each_row_to_one_reader():
    @ray.remote(num_cpus=0, scheduling_strategy="SPREAD")
    def read(shard):
        return [id for batch in shard.iter_batches() for id in batch["id"].tolist()]

    shards = numbers().streaming_split(2, equal=True)
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda shard: ray.get(read.remote(shard)), shards)
    assert len(first) == len(second)
    assert sorted(first + second) == list(range(ROWS))


@story
def a_killed_worker_loses_no_row():
    def die_once(batch):
        if 300 in batch["id"] and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    class DiesOnce:
        def __call__(self, batch):
            return die_once(batch)

    for step, options in [(die_once, {}), (DiesOnce, {"compute": ray.data.ActorPoolStrategy(size=1)})]:
        with tempfile.TemporaryDirectory() as folder:
            mark = Path(folder, "died")
            assert sorted(ids(numbers().map_batches(step, **options))) == list(range(ROWS))
            assert mark.exists()


@story
def five_times_the_store_streams_through():
    blocks, block_bytes = 80 * NODES, STORE_BYTES // 16

    def fill(batch):
        return {"id": batch["id"], "x": numpy.full((1, block_bytes // 8), batch["id"][0])}

    wide, seen = ray.data.range(blocks, override_num_blocks=blocks).map_batches(fill), []
    for batch in wide.iter_batches(batch_size=1):
        assert batch["x"][0, -1] == batch["id"][0]
        seen.append(batch["id"][0])
    assert sorted(seen) == list(range(blocks))
    spilled = get_memory_info_reply(get_state_from_address()).store_stats.spilled_bytes_total
    assert spilled < blocks * block_bytes / 5, spilled


@story_of_two_nodes
def blocks_that_are_lost_with_a_node_are_computed_again():
    def widen(batch):
        while hold.exists():
            time.sleep(0.01)
        return {"id": batch["id"], "x": numpy.ones((len(batch["id"]), 1000))}

    def rerunning():
        return [task.labels for task, _ in get_local_ongoing_lineage_reconstruction_tasks()]

    away = {"num_cpus": 0.5, "resources": {"away": 1}}
    lost = cluster.add_node(num_cpus=2, resources={"away": 4}, object_store_memory=STORE_BYTES)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        hold = Path(folder, "hold")
        wide = numbers().map_batches(widen, **away).materialize()
        hold.touch()
        cluster.add_node(num_cpus=2, resources={"away": 4}, object_store_memory=STORE_BYTES)
        cluster.remove_node(lost, allow_graceful=False)
        found = threads.submit(ids, wide)
        try:
            assert all(until(rerunning))  # Data tells by the labels which of its steps holds those CPUs.
        finally:
            hold.unlink()
        assert sorted(found.result()) == list(range(ROWS))
    assert not rerunning()


@story_of_two_nodes
def a_pool_of_actors_outlives_its_node():
    class Widen:
        def __call__(self, batch):
            return {"id": batch["id"], "x": numpy.ones((len(batch["id"]), 100_000))}

    offer = {"num_cpus": 1, "resources": {"pool": 1}, "object_store_memory": STORE_BYTES}
    lost, seen = cluster.add_node(**offer), []
    pool = {"compute": ray.data.ActorPoolStrategy(size=1), "resources": {"pool": 1}}
    for row in ray.data.range(40, override_num_blocks=40).map_batches(Widen, **pool).iter_rows():
        seen.append(row["id"])
        if len(seen) == 2:
            cluster.add_node(**offer)
            cluster.remove_node(lost, allow_graceful=False)
    assert sorted(seen) == list(range(40))


tell_stories(cpus=4, gpus=2)
