import importlib
import importlib.metadata
import importlib.util
import inspect
import pickle
import subprocess
import sys

import pytest

import aliquot
from aliquot._ray import installed

without_ray = pytest.mark.skipif(installed.folder() is not None, reason="an installed Ray has these")


def test_submodules_are_aliquots_own(alias):
    from ray.exceptions import RayTaskError
    from ray.util.queue import Queue

    assert alias.util is aliquot.util
    assert RayTaskError is aliquot.exceptions.RayTaskError
    assert pickle.loads(pickle.dumps(Queue)) is aliquot.util.queue.Queue
    assert pickle.loads(b"cray.util.queue\nQueue\n.") is Queue
    assert aliquot.util.queue.__spec__.name == "aliquot.util.queue"


@pytest.mark.parametrize(
    "program",
    [
        "import ray.util.placement_group, ray; assert callable(ray.util.placement_group)",
        "from ray.util.placement_group import *; from ray.util import placement_group as f; f.__call__",
        "import ray; ray.util.scheduling_strategies, ray._private.state.state, ray.util.queue, ray.actor",
        "from ray.util.collective.types import ReduceOp; from ray.util.state.api import get_actor",
        "from ray.util.multiprocessing.pool import Pool; from ray import *; remote",
        "from ray.dag.input_node import InputNode; from ray.experimental.compiled_dag_ref import *",
    ],
)
def test_names_resolve_whatever_is_imported_first(alias, program):
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == ""


def test_probes_for_ray_find_the_version_whose_api_this_is(alias):
    assert importlib.util.find_spec("ray") is not None
    assert importlib.metadata.version("ray") == alias.__version__ == "2.61.0"


@without_ray
@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("import ray.rllib", ModuleNotFoundError),
        ("from ray import rllib", ImportError),
        ("from ray.util.dask import ray_dask_get", ModuleNotFoundError),
        ("import ray; ray.java_function", AttributeError),
        ("import ray; ray.util.iter", AttributeError),
        ("from ray._private.worker import print_logs", ImportError),
    ],
)
def test_a_name_that_is_lacking_says_so(alias, statement, error):
    with pytest.raises(error, match="is absent: `ray` is aliquot here"):
        exec(statement)


@without_ray
def test_probes_for_a_name_that_is_lacking_get_a_plain_no(alias):
    assert importlib.util.find_spec("ray.rllib") is None
    assert not hasattr(alias, "rllib")


@without_ray
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("ray.data", "from_pandas_refs"),
        ("ray.data.block", "Block"),
        ("ray.serve", "deployment"),
        ("ray.experimental", "register_nixl_memory"),
        ("ray.experimental", "set_target_for_ref"),
    ],
)
def test_rays_libraries_import_and_raise_when_called(alias, module, name):
    imported = getattr(importlib.import_module(module), name)

    with pytest.raises(NotImplementedError, match=f"{module}.{name} is absent"):
        imported()


@without_ray
def test_an_absent_class_serves_in_annotations_and_checks(alias):
    assert not isinstance([], alias.data.Dataset | None)
    assert inspect.getmodule(sys._getframe()) is not alias.data  # This looks at every module's __file__.
