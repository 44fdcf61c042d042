"""NumPy stands for PyTorch here, as it is treated alike and is quicker to import."""

import os
import sys
from importlib.util import find_spec

import pytest

import aliquot
from tests.node.harness import named
from tests.observe.work import runtime_elsewhere
from tests.support import eventually


def learner(before=lambda: None, module="numpy"):
    """A new class, whose actors say whether they were born with the module."""
    mark = os.urandom(8)

    @aliquot.remote(num_cpus=0)
    class Learner:
        def load(self):
            born_with_it = mark and module in sys.modules
            before()
            __import__(module)
            return born_with_it

    return Learner


def born_with_it(cls, **env):
    return aliquot.get(cls.options(runtime_env={"env_vars": env}).remote().load.remote())


def test_later_actors_of_a_class_are_born_with_what_its_first_imported(runtime):
    first, other = learner(), learner()

    assert [born_with_it(first, RANK=str(rank)) for rank in range(3)] == [False, True, True]
    assert not born_with_it(first, ALIQUOT_AUTO_PRELOAD="0")
    assert not born_with_it(other)


@pytest.mark.parametrize(
    "before", [lambda: os.environ.update(OMP_NUM_THREADS="7"), lambda: __import__("yaml._yaml")]
)
def test_an_actor_that_prepares_for_the_import_always_does_it_itself(runtime, before):
    cls = learner(before)

    assert [born_with_it(cls), born_with_it(cls)] == [False, False]


def prepared(cls, variables, look=lambda: None, **env):
    """Whether a new actor that sets the variables first was born with NumPy, and what it then sees."""

    def load(_):
        was_born_with_it = "numpy" in sys.modules
        os.environ.update(variables)
        from numpy.linalg import norm  # noqa: F401

        return was_born_with_it, look()

    return aliquot.get(cls.options(runtime_env={"env_vars": env}).remote().__ray_call__.remote(load))


@pytest.mark.parametrize("count", ["2", "500"])
def test_a_later_actor_that_sets_its_thread_count_gets_what_its_own_import_would(runtime, count):
    def threads():
        import threadpoolctl

        return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]

    cls = learner()
    assert prepared(cls, {"OMP_NUM_THREADS": "1"}, threads, OMP_NUM_THREADS="1") == (False, [1])
    born, own = [prepared(cls, {"OMP_NUM_THREADS": count}, threads, OMP_NUM_THREADS="1") for _ in range(2)]

    assert (born, own[0]) == ((True, own[1]), False)


def test_a_later_actor_that_sets_a_variable_too_late_says_so_and_is_the_last(runtime, capfd):
    cls, printed = learner(), []
    settings = [{}, {"NUMPY_MADVISE_HUGEPAGE": "0"}, {}, {}]

    assert [prepared(cls, each)[0] for each in settings] == [False, True, False, False]
    warning = "changed NUMPY_MADVISE_HUGEPAGE before it imported numpy"
    eventually(lambda: printed.extend(capfd.readouterr()) or warning in "".join(printed))


def test_an_actor_that_sets_variables_after_the_import_changes_nothing(runtime):
    def look():
        os.environ["NUMPY_LATE"] = "1"
        import numpy  # noqa: F401

        return __import__.__module__

    cls = learner()

    assert [prepared(cls, {}, look) for _ in range(3)] == [(born, "builtins") for born in (False, True, True)]


def test_a_working_dirs_own_module_of_that_name_is_never_replaced(runtime, tmp_path):
    (tmp_path / "numpy.py").touch()
    cls = learner().options(runtime_env={"working_dir": str(tmp_path)})

    assert [aliquot.get(cls.remote().load.remote()) for _ in range(2)] == [False, False]


def test_wished_preloads_see_their_variables_and_fall_back_if_they_fail(start, tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("import os; MODE = os.environ.get('HEAVY_MODE'); assert MODE != 'bad'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ALIQUOT_PRELOAD", "heavy")
    start()

    def mode(**env):
        look = aliquot.remote(runtime_env={"env_vars": env})(
            lambda: vars(sys.modules.get("heavy", os)).get("MODE", "absent")
        )
        return aliquot.get(look.remote())

    assert [mode(), mode(HEAVY_MODE="fast"), mode(HEAVY_MODE="bad")] == [None, "fast", "absent"]


def test_a_jobs_extra_fork_servers_end_with_it():
    with runtime_elsewhere(num_cpus=1) as address:
        before = {process.pid for process in named("forks")}
        with aliquot.init(address):
            cls = learner()
            assert [born_with_it(cls), born_with_it(cls)] == [False, True]
            servers = [process for process in named("forks") if "numpy" in str(process.memory_maps())]
        assert servers and not before & {process.pid for process in servers}
        eventually(lambda: not any(process.is_running() for process in servers), seconds=8)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_pytorch_is_preloaded_with_the_allocator_settings_of_its_actor(start):
    start()
    cls = learner(module="torch")
    assert not born_with_it(cls)
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "TQDM_DISABLE": "1"}
    actor = cls.options(runtime_env={"env_vars": variables}).remote()

    def variables_at_exec(_):
        with open("/proc/self/environ") as file:
            return file.read().split("\0")

    assert aliquot.get(actor.load.remote())
    at_exec = aliquot.get(actor.__ray_call__.remote(variables_at_exec))
    assert {f"{name}={value}" for name, value in variables.items()} <= set(at_exec)
