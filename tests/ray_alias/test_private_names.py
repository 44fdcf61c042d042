import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

import aliquot
from tests.support import run_script

NOSET = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"


def mask():
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def test_resources_per_node_show_what_is_taken(ray, probe):
    node = ray.get_runtime_context().get_node_id()
    probe(num_gpus=1)(mask)

    assert ray._private.state.total_resources_per_node()[node]["GPU"] == 4
    assert ray._private.state.available_resources_per_node()[node]["GPU"] == 3


def test_the_private_group_table_and_address_equal_the_public_ones(ray, group):
    ray.get(group.ready())

    assert ray._private.state.state.placement_group_table(group.id) == ray.util.placement_group_table(group)
    assert ray._private.services.get_node_ip_address() == ray.util.get_node_ip_address()


@pytest.mark.parametrize("address", ["", "sys.argv[1]"])
def test_a_process_that_an_actor_starts_joins_the_same_runtime(ray, probe, address):
    child = f"import ray, sys; ray.init({address}); print(ray.nodes()[0]['NodeID'])"

    def start_child():
        joined = ray._private.worker.global_worker.gcs_client.address
        return subprocess.check_output([sys.executable, "-c", child, joined], text=True).strip()

    without_alias = {"PYTHONPATH": str(Path(aliquot.__file__).parents[1])}

    assert probe(runtime_env={"env_vars": without_alias})(start_child) == ray.nodes()[0]["NodeID"]


def test_a_handle_has_rays_dunder_methods_and_its_state_can_be_looked_up(ray):
    from ray.experimental.state.api import get_actor

    class Plain:
        answer = 42

    decorated = ray.remote(Plain)
    actor = decorated.remote()

    assert decorated.__ray_actor_class__ is Plain
    assert ray.get(actor.__ray_ready__.remote())
    assert ray.get(actor.__ray_call__.remote(lambda self, more: self.answer + more, 1)) == 43
    assert get_actor(actor._actor_id.hex()).get("state") == "ALIVE"
    assert isinstance(actor.__ray_ready__.remote(), ray._raylet.ObjectRef)


def test_names_for_configuration_and_diagnostics_import(ray):
    from ray._private.runtime_env import nsight, packaging  # noqa: F401
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
    from ray.scripts.scripts import memory_summary

    assert RAY_JOB_CONFIG_JSON_ENV_VAR not in os.environ
    assert "cuda" in nsight.NSIGHT_DEFAULT_CONFIG["t"]
    assert "of 191 MiB" in memory_summary(stats_only=True, num_entries=5)
    assert ray.ray_constants.REDIS_DEFAULT_PASSWORD == ""


def test_with_noset_the_mask_stays_the_machines_while_the_grant_is_named(ray, probe):
    run = probe(num_gpus=1, runtime_env={"env_vars": {NOSET: "1"}})

    assert run(mask) == "4,5,6,7"
    assert len(run(ray.get_gpu_ids)) == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ""),
        ({"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}, "4,5,6,7"),
        ({"CUDA_VISIBLE_DEVICES": "5,6"}, "5,6"),
    ],
)
def test_work_without_a_gpu_sees_none_unless_it_says_otherwise(probe, variables, expected):
    assert probe(runtime_env={"env_vars": variables})(mask) == expected


def test_workers_get_the_drivers_environment_as_it_was_at_init(probe, monkeypatch):
    monkeypatch.setenv("SET_AFTER_INIT", "yes")
    names = ["SET_BEFORE_INIT", "SET_AFTER_INIT", "OMP_NUM_THREADS"]

    assert probe(num_cpus=2)(lambda: [os.environ.get(name) for name in names]) == ["yes", None, "2"]


@pytest.mark.parametrize(("setting", "package"), [("1", "uvloop"), ("0", "asyncio")])
def test_ray_use_uvloop_chooses_an_actors_event_loop(ray, setting, package):
    @ray.remote(runtime_env={"env_vars": {"RAY_USE_UVLOOP": setting}})
    class Server:
        async def loop(self):
            return type(asyncio.get_running_loop()).__module__

    assert ray.get(Server.remote().loop.remote()).startswith(package)


def test_a_program_can_init_again_and_hide_unhandled_errors(alias, tmp_path):
    program = """
        import os, ray
        for hidden in "01":
            os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = hidden
            ray.init("local", num_cpus=1, _temp_dir=os.path.dirname(__file__))
            ray.wait([ray.remote(lambda: {}["key " + hidden]).remote()])
            ray.get(ray.remote(lambda: None).remote())
            ray.shutdown()
    """

    done = run_script(tmp_path, program)

    assert done.returncode == 0
    assert "KeyError: 'key 0'" in done.stderr
    assert "key 1" not in done.stderr
