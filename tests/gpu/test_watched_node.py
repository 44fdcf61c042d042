"""From a request to the driver and back, on a node whose NVML is the stand-in."""

import os
import subprocess

import psutil
import pytest

import aliquot
from aliquot._node.machine import gpu_processes
from aliquot.exceptions import OutOfMemoryError, RayActorError, RuntimeEnvSetupError
from aliquot.util import state
from tests.fake_nvml import GIB, FakeNvml, gpu
from tests.observe.work import runtime_elsewhere, started
from tests.support import eventually

CORES = sorted(os.sched_getaffinity(0))
ends_workers = pytest.mark.skipif(
    os.path.exists(gpu_processes._CONTROL_DEVICE) and not gpu_processes._has_hosts_pids(),
    reason="in a container with a real driver, only a worker that has opened it is ended",
)


def cards(**state_of_first):
    return [
        gpu(0, "NVIDIA L4", 24 * GIB, cores=CORES[:1], **state_of_first),
        gpu(1, memory=80 * GIB, cores=CORES[-1:]),
    ]


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    nvml = FakeNvml(tmp_path_factory.mktemp("nvml"), cards())
    settings = {"CUDA_VISIBLE_DEVICES": "0,1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    with runtime_elsewhere(nvml.environment | settings, num_cpus=2) as address, aliquot.init(address):
        yield nvml


def on_small_card(env=None, **options):
    return started(accelerator_type="L4", runtime_env={"env_vars": env or {}}, **options)


def run(actor, function):
    return aliquot.get(actor.__ray_call__.remote(lambda _: function()))


def read(times):
    """Each look at the status takes a new reading."""
    return [state.status()["nodes"][0]["gpus"] for _ in range(times)][-1]


def budget_and_limit():
    return aliquot.get_runtime_context().get_gpu_memory_budget(), os.environ.get("CUPY_GPU_MEMORY_LIMIT")


@pytest.mark.parametrize(
    ("request_", "cap", "limit"),
    [
        ({"gpu_memory": "6GiB"}, "", "5637144576"),
        ({"gpu_memory": "6GiB"}, "0", None),
        ({"num_gpus": 0.25}, "", None),
        ({"num_gpus": 0.25}, "1", "5637144576"),
    ],
)
def test_work_is_capped_if_it_asks_in_bytes_or_opts_in(nvml, request_, cap, limit):
    actor, _ = on_small_card({"ALIQUOT_GPU_CAP": cap}, **request_)

    assert run(actor, budget_and_limit) == (6 * GIB, limit)


def test_a_kept_worker_never_serves_a_task_with_another_budget(nvml):
    task = aliquot.remote(max_calls=0, accelerator_type="L4")(budget_and_limit)
    requests = [{"gpu_memory": 6 * GIB}, {"num_gpus": 0.25}, {"gpu_memory": 6 * GIB - 1}]

    assert [aliquot.get(task.options(**each).remote()) for each in requests] == [
        (6 * GIB, "5637144576"),
        (6 * GIB, None),
        (6 * GIB - 1, "5637144575"),
    ]


def test_a_bad_setting_fails_the_work_by_name(nvml):
    env = {"env_vars": {"ALIQUOT_GPU_OVERRUN": "kill"}}
    task = aliquot.remote(gpu_memory=GIB, runtime_env=env)(budget_and_limit)

    with pytest.raises(RuntimeEnvSetupError, match=r"ALIQUOT_GPU_OVERRUN='kill' .* end, warn"):
        aliquot.get(task.remote())


@ends_workers
def test_the_tree_that_overruns_is_ended_and_its_neighbours_run_on(nvml):
    greedy, parent = on_small_card(gpu_memory="2GiB")
    modest, within = on_small_card(gpu_memory="4GiB")
    uncapped, beyond = on_small_card(num_gpus=0.125)
    child = run(greedy, lambda: subprocess.Popen(["sleep", "600"]).pid)
    nvml.show(cards(processes=[[parent, GIB], [child, 2 * GIB], [within, 4 * GIB], [beyond, 9 * GIB]]))
    read(2)
    aliquot.get(aliquot.util.actor_death(greedy))

    with pytest.raises(OutOfMemoryError, match=r"used 3 GiB of GPU 0 .* its budget is 2 GiB"):
        aliquot.get(greedy.pid.remote())
    assert not psutil.pid_exists(child)
    assert aliquot.get([modest.pid.remote(), uncapped.pid.remote()]) == [within, beyond]
    shown = {each["pid"]: (each["memory_used"], each["over_share"]) for each in read(1)[0]["shares"]}
    assert (shown[within], shown[beyond]) == ((4 * GIB, False), (9 * GIB, True))


@ends_workers
def test_a_task_that_overruns_fails_with_both_figures(nvml):
    @aliquot.remote(gpu_memory="2GiB", accelerator_type="L4", max_retries=0)
    def greedy():
        nvml.show(cards(processes=[[os.getpid(), 5 * GIB]]))
        while True:
            read(1)

    with pytest.raises(OutOfMemoryError, match=r"The task used 5 GiB of GPU 0 .* its budget is 2 GiB"):
        aliquot.get(greedy.remote())


@ends_workers
@pytest.mark.parametrize(
    ("policy", "listed_as", "ending"),
    [("warn", "processes", "or use less.\n"), ("end", "mps_clients", "MPS can hang the others.\n")],
)
def test_an_overrun_that_is_spared_gets_one_warning(nvml, capfd, policy, listed_as, ending):
    actor, pid = on_small_card({"ALIQUOT_GPU_OVERRUN": policy}, gpu_memory="2GiB")
    nvml.show(cards(**{listed_as: [[pid, 3 * GIB]]}))
    read(5)
    printed = []
    actor.say.remote("still here")
    eventually(lambda: printed.extend(capfd.readouterr()) or "still here" in "".join(printed))

    assert "".join(printed).count(f"(pid {pid}) used 3 GiB of GPU 0") == 1
    assert ending in "".join(printed)


@pytest.mark.parametrize(("bind", "cores"), [("", CORES), ("1", CORES[:1])])
def test_a_worker_is_bound_to_its_gpus_cores_on_request(nvml, bind, cores):
    actor, _ = on_small_card({"ALIQUOT_GPU_BIND_CORES": bind}, num_gpus=0.5)

    assert run(actor, lambda: sorted(os.sched_getaffinity(0))) == cores


def test_a_failed_gpu_alone_loses_its_work(nvml):
    """The last test, since the card stays out."""
    blocker, _ = started(num_gpus=1, accelerator_type="H100")
    (doomed, _), (movable, first_pid) = started(gpu_memory="8GiB"), started(gpu_memory="8GiB", max_restarts=1)
    aliquot.kill(blocker)
    bystander, pid = started(gpu_memory="40GiB")
    nvml.raise_xid(cards()[0], 79)
    aliquot.get(aliquot.util.actor_death(doomed))

    with pytest.raises(RayActorError, match=r"GPU 0 of .* failed \(it has fallen off the bus \(Xid 79\)\)"):
        aliquot.get(doomed.pid.remote())
    eventually(lambda: not psutil.pid_exists(first_pid))
    where = movable.__ray_call__.options(max_task_retries=1).remote(
        lambda _: os.environ["CUDA_VISIBLE_DEVICES"]
    )
    assert aliquot.get(where) == cards()[1]["uuid"]
    assert aliquot.get(bystander.pid.remote()) == pid
    assert [card["failure"] for card in read(1)] == ["it has fallen off the bus (Xid 79)", None]
    assert aliquot.cluster_resources()["GPU"] == 1
