"""Run mixed work on real processes while killing them at random, and check that every promise holds.

The run has ten rounds. Each ends with a pause, in which the ledger must be whole, and in which the
memory and descriptors of the driver and the agent are read. The exit status is 1 if anything is wrong.
"""

import argparse
import contextlib
import fcntl
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import aliquot
from aliquot._control.state.state import HISTORY
from aliquot.exceptions import ActorPlacementGroupRemoved, TaskPlacementGroupRemoved
from aliquot.util import placement_group, remove_placement_group
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy

ROUNDS = 10
SHARES = (0.25, 1 / 3, 0.5, 0.57, 1, 2)
HANG_SECONDS = 120
SPARE_MEGABYTES, SPARE_DESCRIPTORS = (
    2,
    16,
)  # The driver's memory wanders by several MB; idle workers come and go.
GUEST = """
import time, aliquot
aliquot.init(address={address!r})
holder = aliquot.remote(type("Holder", (), {{}})).options(num_gpus=0.5, max_restarts=-1).remote()
kept = aliquot.put(bytes(2_000_000)), [aliquot.remote(lambda: time.sleep(0.01)).remote() for _ in range(500)]
print(flush=True)
time.sleep(60)
"""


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


@aliquot.remote(num_cpus=1)
class Bystander:
    pass


def get(references: Any) -> Any:
    return aliquot.get(references, timeout=HANG_SECONDS)


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise AssertionError(f"A wrong result: {got!r:.200} in place of {wanted!r:.200}")


# Each story does one piece of work, and returns how many results it checked.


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


def killed_driver(rng: random.Random, folder: Path) -> int:
    program = GUEST.format(
        address=get(aliquot.remote(max_retries=-1)(lambda: os.environ["RAY_ADDRESS"]).remote())
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as guest:
        assert guest.stdout is not None
        expect(guest.stdout.readline(), b"\n")
        time.sleep(rng.random())
        guest.kill()
    time.sleep(rng.random() * 3)
    return 1


STORIES = (chained_tasks, gpu_tasks, restarting_actor, group_removed_under_its_work, killed_driver)


class Sample(NamedTuple):
    driver_megabytes: float
    agent_megabytes: float
    driver_descriptors: int
    agent_descriptors: int


@contextlib.contextmanager
def killing(agent: psutil.Process, rng: random.Random, counts: Counter[str]) -> Iterator[None]:
    """SIGKILL the agent's descendants at random: workers, their children, keepers and the fork server."""
    stop = threading.Event()

    def strike() -> None:
        while not stop.wait(rng.uniform(0.02, 0.3)):
            with contextlib.suppress(psutil.Error, IndexError):
                victim = rng.choice(agent.children(recursive=True))
                # A fork server that is killed on four boots in a row is an error by design.
                if victim.ppid() != agent.pid or victim.children():
                    victim.kill()
                    counts["kills"] += 1

    killer = threading.Thread(target=strike)
    killer.start()
    try:
        yield
    finally:
        stop.set()
        killer.join()


def repeat(story: Callable[[random.Random, Path], int], seed: float, folder: Path, until: float) -> int:
    rng, checked = random.Random(seed), 0
    while time.monotonic() < until:
        checked += story(rng, folder)
    return checked


def sample_at_rest(agent: psutil.Process, folder: Path) -> Sample:
    deadline = time.monotonic() + HANG_SECONDS
    while aliquot.available_resources() != aliquot.cluster_resources():
        if time.monotonic() > deadline:
            raise AssertionError(f"The ledger is not whole: {aliquot.available_resources()} is free.")
        time.sleep(0.05)
    expect(len(get(on_gpu.options(num_cpus=4, num_gpus=4).remote(folder, 4))), 4)
    time.sleep(5)  # Surplus workers and spare processes end.
    processes = psutil.Process(), agent
    private = [(info.rss - info.shared) / 1e6 for info in (process.memory_info() for process in processes)]
    return Sample(*private, *(process.num_fds() for process in processes))  # type: ignore[arg-type]


def fill_histories() -> None:
    """Those of dead actors and removed groups would take minutes to fill, and look like a leak meanwhile."""
    for _ in range(HISTORY):
        group = placement_group([{"CPU": 1}, {"GPU": 0.5}])
        place = PlacementGroupSchedulingStrategy(group, 0)
        get(Bystander.options(scheduling_strategy=place).remote().__ray_ready__.remote())
        remove_placement_group(group)


def growth(samples: list[Sample]) -> list[str]:
    """Compare rounds 2 to 4 with the last three, by their least: a leak raises that, and a spike does not."""
    spare = (SPARE_MEGABYTES, SPARE_MEGABYTES, SPARE_DESCRIPTORS, SPARE_DESCRIPTORS)
    return [
        f"{name} grew from {min(values[1:4]):.1f} to {min(values[-3:]):.1f}"
        for name, values, slack in zip(Sample._fields, zip(*samples, strict=True), spare, strict=True)
        if min(values[-3:]) > min(values[1:4]) + slack
    ]


def run(minutes: float, rng: random.Random, folder: Path) -> list[str]:
    (agent,) = psutil.Process().children()
    counts: Counter[str] = Counter()
    samples = []
    fill_histories()
    print("round  results  kills  driver MB  agent MB  driver fds  agent fds")
    for number in range(1, ROUNDS + 1):
        until = time.monotonic() + minutes * 60 / ROUNDS
        with killing(agent, rng, counts), ThreadPoolExecutor(len(STORIES)) as pool:
            running = [pool.submit(repeat, story, rng.random(), folder, until) for story in STORIES]
            counts["results"] += sum(story.result() for story in running)
        samples.append(sample_at_rest(agent, folder))
        row = number, counts["results"], counts["kills"], *samples[-1]
        print("{:5} {:8} {:6} {:10.1f} {:9.1f} {:11} {:10}".format(*row), flush=True)
    overfull = [path.name.split("-")[1:] for path in folder.glob("over-*")]
    return [f"GPU {device} reached {int(held) / 10_000}" for device, held in overfull] + growth(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="of work and kills, without the pauses")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    aliquot.init(address="local", num_cpus=4, num_gpus=4, object_store_memory=300_000_000)
    with tempfile.TemporaryDirectory() as folder:
        try:
            faults = run(options.minutes, random.Random(options.seed), Path(folder))
        finally:
            aliquot.shutdown()
    print(
        "\n".join(faults)
        or "No wrong result, no device over 1, the ledger whole, memory and descriptors flat."
    )
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
