"""Stories of tasks, actors and groups."""

import contextlib
import fcntl
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import aliquot
from aliquot.exceptions import ActorPlacementGroupRemoved, TaskPlacementGroupRemoved
from aliquot.util import placement_group, remove_placement_group
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from chaos_stories.checks import HANG_SECONDS, expect, get

SHARES = (0.25, 1 / 3, 0.5, 0.57, 1, 2)


def occupy(folder: Path, gpus: float) -> tuple[str, ...]:
    """Claim a share of each device by a file lock, which the kernel holds until this whole tree is gone."""
    devices = tuple(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    if "CHAOS_OCCUPIED" in os.environ:
        return devices
    os.environ["CHAOS_OCCUPIED"] = "1"
    for device in devices:
        with open(folder / f"turn-{device}", "w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            claim, _ = tempfile.mkstemp(prefix=f"claim-{device}-{int(min(gpus, 1) * 10_000)}-", dir=folder)
            fcntl.flock(claim, fcntl.LOCK_EX)
            held = sum(_live_share(path) for path in folder.glob(f"claim-{device}-*"))
        if held > 10_000:
            (folder / f"over-{device}-{held}").touch()
        subprocess.Popen(["sleep", "600"], pass_fds=[claim], start_new_session=True)
    return devices


def _live_share(claim: Path) -> int:
    with open(claim) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(claim.name.split("-")[2])
    claim.unlink()
    return 0


def mix(number: int, before: tuple[int, bytes]) -> tuple[int, bytes]:
    value = (number * number + before[0] + len(before[1])) % 1_000_003
    return value, bytes([value % 251]) * (300_000 if value % 20 == 0 else 8)


mix_remotely = aliquot.remote(max_retries=-1)(mix)
on_gpu = aliquot.remote(num_cpus=0, max_retries=-1)(occupy)


@aliquot.remote(max_retries=-1)
def count_leaves(depth: int) -> int:
    return sum(aliquot.get([count_leaves.remote(depth - 1) for _ in range(2)])) if depth else 1


@aliquot.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
class Model:
    def __init__(self, folder: Path, gpus: float, weights: bytes) -> None:
        self.devices, self.size = occupy(folder, gpus), len(weights)

    def apply(self, number: int) -> tuple[int, tuple[str, ...]]:
        time.sleep(0.005)
        return number + self.size, self.devices


def chained_tasks(rng: random.Random, folder: Path) -> int:
    references, wanted = [aliquot.put((0, b""))], [(0, b"")]
    for number in range(100):
        parent = rng.randrange(len(references))
        references.append(mix_remotely.remote(number, references[parent]))
        wanted.append(mix(number, wanted[parent]))
    expect(get(references), wanted)
    expect(get(count_leaves.remote(2)), 4)
    return len(wanted) + 1


def gpu_tasks(rng: random.Random, folder: Path) -> int:
    shares = rng.choices(SHARES, k=4)
    tasks = [
        on_gpu.options(num_gpus=share, max_calls=rng.randrange(2)).remote(folder, share) for share in shares
    ]
    expect([len(devices) for devices in get(tasks)], [max(share, 1) for share in shares])
    return len(shares)


def restarting_actor(rng: random.Random, folder: Path) -> int:
    share = rng.choice(SHARES)
    model = Model.options(num_gpus=share).remote(folder, share, aliquot.put(bytes(500_000)))
    results = get([model.apply.remote(number) for number in range(40)])
    expect([value for value, _ in results], list(range(500_000, 500_040)))
    if rng.random() < 0.5:
        aliquot.kill(model)
    return len(results)


def group_removed_under_its_work(rng: random.Random, folder: Path) -> int:
    group = placement_group([{"GPU": 1}, {"GPU": 0.5}])
    get(group.ready())
    owned = [tuple(bundle.gpu_ids) for bundle in group.devices()]
    places = [
        {"num_gpus": 0.25, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, i)} for i in (0, 1)
    ]
    models = [Model.options(**place).remote(folder, 0.25, b"") for place in places]
    calls = [(model.apply.remote(n), (n, owned[i])) for n in range(10) for i, model in enumerate(models)]
    calls += [(on_gpu.options(**place).remote(folder, 0.25), owned[i]) for i, place in enumerate(places)]
    aliquot.wait([call for call, _ in calls], num_returns=rng.randint(1, len(calls)), timeout=HANG_SECONDS)
    remove_placement_group(group)
    for call, wanted in calls:
        with contextlib.suppress(ActorPlacementGroupRemoved, TaskPlacementGroupRemoved):
            expect(get(call), wanted)
    return len(calls)
