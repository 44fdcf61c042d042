"""Budgets, overruns and failures, in a runtime whose two cards are the stand-in's."""

import os
import subprocess

import pynvml
import pytest
from click.testing import CliRunner
from prometheus_client import CollectorRegistry

import aliquot
from aliquot.cli import main
from aliquot.exceptions import OutOfMemoryError, RayError, RuntimeEnvSetupError
from aliquot.util import state
from aliquot.util.prometheus import Collector
from tests.fake_nvml import GIB, FakeNvml, gpu
from tests.support import SMALL_STORE, Gate, eventually

NEAR = min(os.sched_getaffinity(0))


def cards(large=(), small=()):
    return [gpu(0, cores=[NEAR], **dict(large)), gpu(1, "NVIDIA L4", 24 * GIB, **dict(small))]


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        nvml = FakeNvml(tmp_path_factory.mktemp("nvml"), cards()).install(patch)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        aliquot.init(num_cpus=2, object_store_memory=SMALL_STORE)
        yield nvml
        aliquot.shutdown()


@aliquot.remote(num_cpus=0, accelerator_type="H100")
class Model:
    def run(self, function):
        return function()


def model(env=None, **options):
    return Model.options(runtime_env={"env_vars": env or {}}, **options).remote()


def run(actor, function):
    return aliquot.get(actor.run.remote(function))


def budget_and_caps():
    names = ("CUPY_GPU_MEMORY_LIMIT", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    return aliquot.get_runtime_context().get_gpu_memory_budget(), *map(os.environ.get, names)


def test_bytes_turn_the_cap_on_and_a_fraction_only_on_request(nvml):
    cap = 20 * GIB - (768 << 20)
    capped = 20 * GIB, str(cap), str(cap / (80 * GIB))

    assert run(model(gpu_memory="20GiB"), budget_and_caps) == capped
    assert run(model({"ALIQUOT_GPU_CAP": "1"}, num_gpus=0.25), budget_and_caps) == capped
    assert run(model(num_gpus=0.25), budget_and_caps) == (20 * GIB, None, None)
    assert run(model({"ALIQUOT_GPU_CAP": "0"}, gpu_memory=GIB), budget_and_caps) == (GIB, None, None)
    assert run(model({"ALIQUOT_GPU_CAP": "1"}), budget_and_caps) == budget_and_caps() == (None, None, None)


def test_a_kept_worker_never_serves_a_task_with_another_budget(nvml):
    task = aliquot.remote(max_calls=0)(budget_and_caps)

    for size in (2 * GIB, 3 * GIB, 2 * GIB):
        assert aliquot.get(task.options(gpu_memory=size).remote())[:2] == (size, str(size - (768 << 20)))


def test_a_bad_setting_fails_the_work_by_name(nvml):
    task = aliquot.remote(gpu_memory=GIB, runtime_env={"env_vars": {"ALIQUOT_GPU_OVERRUN": "kill"}})(int)

    with pytest.raises(RuntimeEnvSetupError, match=r"ALIQUOT_GPU_OVERRUN='kill'.*end, warn"):
        aliquot.get(task.remote())


def test_a_worker_is_bound_to_its_gpus_cores_on_request(nvml):
    def cores():
        return os.sched_getaffinity(0)

    assert run(model({"ALIQUOT_GPU_BIND_CORES": "1"}, num_gpus=0.1), cores) == {NEAR}
    assert run(model(num_gpus=0.1), cores) == cores()


def test_only_the_capped_tree_that_overruns_is_ended(nvml, capfd):
    actors = {
        "greedy": model(gpu_memory="10GiB"),
        "modest": model(gpu_memory="10GiB", name="modest"),
        "uncapped": model(num_gpus=0.125),
        "warned": model({"ALIQUOT_GPU_OVERRUN": "warn"}, gpu_memory="5GiB"),
        "mps": model(gpu_memory="4GiB"),
    }
    pids = {name: run(actor, os.getpid) for name, actor in actors.items()}
    child = run(actors["greedy"], lambda: subprocess.Popen(["sleep", "600"]).pid)
    uses = [[pids["greedy"], 6 * GIB], [child, 6 * GIB], [pids["modest"], 10 * GIB]]
    uses += [[pids["uncapped"], 20 * GIB], [pids["warned"], 7 * GIB]]
    nvml.show(cards({"processes": uses, "mps_clients": [[pids["mps"], 9 * GIB]]}))

    aliquot.get(aliquot.util.actor_death(actors["greedy"]))
    with pytest.raises(OutOfMemoryError, match=r"used 12 GiB of GPU 0 .* its budget is 10 GiB"):
        run(actors.pop("greedy"), os.getpid)
    registry = CollectorRegistry()
    registry.register(Collector())
    samples = [sample for family in registry.collect() for sample in family.samples]
    nvml.show(cards())

    assert all(run(actor, os.getpid) == pids[name] for name, actor in actors.items())
    assert {s.labels["kind"]: s.value for s in samples if s.labels.get("holder") == "modest"} == {
        "used": 10 * GIB,
        "budget": 10 * GIB,
    }
    said = []
    eventually(lambda: said.append(capfd.readouterr().err) or "Out of memory: ended Model" in "".join(said))
    assert "".join(said).count("used 7 GiB") == "".join(said).count("killing a client of MPS") == 1


def test_a_task_that_overruns_fails_with_both_figures(nvml, tmp_path):
    @aliquot.remote(gpu_memory="2GiB", accelerator_type="H100", max_retries=0)
    def grow():
        nvml.show(cards({"processes": [[os.getpid(), 3 * GIB]]}))
        Gate(tmp_path / "never").wait()

    with pytest.raises(OutOfMemoryError, match=r"The task used 3 GiB .* its budget is 2 GiB"):
        aliquot.get(grow.remote())


def test_a_failed_card_takes_only_its_own_work_and_status_says_why(nvml):
    """The last of this module, as the card stays out."""
    victim, bystander = model(num_gpus=0.5), model(num_gpus=0.25, accelerator_type="L4")
    _, pid = run(victim, os.getpid), run(bystander, os.getpid)

    nvml.raise_xid(cards()[0], 79)
    nvml.show(cards({"error": pynvml.NVML_ERROR_GPU_IS_LOST}))
    aliquot.get(aliquot.util.actor_death(victim))

    with pytest.raises(RayError, match=r"fallen off the bus|GPU is lost"):
        run(victim, os.getpid)
    assert run(bystander, os.getpid) == pid
    assert [bool(each["failure"]) for each in state.status()["nodes"][0]["gpus"]] == [True, False]
    assert "GPU 0  ! failed, and gets no work" in CliRunner().invoke(main, ["status"]).output
    newcomer = model(num_gpus=0.25, accelerator_type=None)
    assert run(newcomer, lambda: os.environ["CUDA_VISIBLE_DEVICES"]) == cards()[1]["uuid"]
