"""What RL frameworks, inference engines and dataframe libraries call, under the name that they call it by."""

import inspect
import os
import sys

import pytest

import aliquot
from aliquot._ray import with_alias
from tests.support import eventually


def modules_of(package):
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == package}


def remove_alias_hook(module):
    hook = vars(module).get("__getattr__")
    if hook is not None and hook.__module__ == "aliquot._ray.finder":
        del module.__getattr__
        if own := inspect.getclosurevars(hook).nonlocals["own"]:
            module.__getattr__ = own


@pytest.fixture(scope="module")
def alias():
    """`ray` as under `aliquot run`, for this process and those that it starts. Other tests never see it."""
    with pytest.MonkeyPatch.context() as patch:
        path = with_alias(os.environ)["PYTHONPATH"]
        patch.setenv("PYTHONPATH", path)
        patch.syspath_prepend(path.split(os.pathsep)[0])
        patch.setattr(sys, "meta_path", list(sys.meta_path))
        for name in modules_of("ray"):
            patch.delitem(sys.modules, name)
        import ray

        yield ray
        for name in modules_of("ray"):
            del sys.modules[name]
    for module in modules_of("aliquot").values():
        remove_alias_hook(module)


@pytest.fixture(scope="module")
def ray(alias):
    """A runtime with the GPUs 4 to 7, started with the keywords that those projects pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
        patch.setenv("SET_BEFORE_INIT", "yes")
        patch.delenv("OMP_NUM_THREADS", raising=False)
        alias.init(
            num_cpus=4,
            num_gpus=4,
            resources={"accelerator_type:H100": 1},
            runtime_env={"env_vars": {"OF_JOB": "job", "OF_BOTH": "job"}, "working_dir": None},
            ignore_reinit_error=True,
            include_dashboard=False,
            log_to_driver=True,
            object_store_memory=200_000_000,
            _memory=1_000_000_000,
            _redis_password="unused",
            _temp_dir=None,
        )
    yield alias
    aliquot.shutdown()


@pytest.fixture
def idle_gpus(ray):
    eventually(lambda: ray.available_resources().get("GPU") == 4)  # An earlier test's workers may be ending.


@pytest.fixture
def probe(ray, idle_gpus):
    """Makes an actor with the given options, and returns a function that runs a lambda in it."""
    actors = []

    @ray.remote
    class Probe:
        pass

    def start(**options):
        actor = Probe.options(**options).remote()
        actors.append(actor)
        return lambda function: ray.get(actor.__ray_call__.remote(lambda self: function()))

    yield start
    for actor in actors:
        ray.kill(actor)


@pytest.fixture
def group(ray, idle_gpus):
    bundles = ray.util.placement_group([{"CPU": 1, "GPU": 1}] * 2, strategy="STRICT_PACK", name="ranks")
    yield bundles
    ray.util.remove_placement_group(bundles)
