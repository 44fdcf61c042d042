"""How the alias loads libraries from an installed Ray. The Ray here is a few lines that each test writes."""

import os
import subprocess
import sys
import textwrap

import pytest

from aliquot._node.machine.linux import is_running
from aliquot._ray import with_alias
from tests.support import eventually

FILES = {
    "ray/__init__.py": "raise SystemExit('the core of the installed Ray was loaded')",
    "ray/_version.py": "version = '2.61.3'",
    "ray/_private/log.py": "def generate_logging_config(): pass",
    "ray/train/__init__.py": "from ray import remote",
    "ray/data/__init__.py": "",
    "ray/_private/arrow_serialization.py": "def _register_custom_datasets_serializers(context): pass",
    "ray/util/serialization.py": "StandaloneSerializationContext = object",
    "ray/tune/__init__.py": "",
    "ray/rllib/__init__.py": "import ray.tune",
    **{f"{package}.py": "" for package in ("pandas", "pyarrow", "fsspec", "gymnasium", "tree")},
}


@pytest.fixture
def run(tmp_path):
    def run(program, files=(), **variables):
        for name, text in {**FILES, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        environ = with_alias({**os.environ, "PYTHONPATH": path, **variables})
        command = [sys.executable, "-c", textwrap.dedent(program)]
        done = subprocess.run(command, env=environ, capture_output=True, text=True)
        return done.stdout.split(), done.stderr

    return run


def test_a_library_comes_from_the_installed_ray_and_its_core_from_aliquot(run, tmp_path):
    printed = run("import ray.train, aliquot; print(ray.train.__file__, ray.train.remote is aliquot.remote)")

    assert printed == ([str(tmp_path / "ray/train/__init__.py"), "True"], "")


def test_with_a_library_cloudpickle_keeps_file_names_and_honours_serializers(run):
    program = """
        import ray.train, ray.cloudpickle, threading
        lock = threading.Lock()
        ray.util.register_serializer(type(lock), serializer=lambda _: "held", deserializer=str.upper)
        function, value = ray.cloudpickle.loads(ray.cloudpickle.dumps((lambda: 1, lock)))
        print(function.__code__.co_filename, value)
    """

    assert run(program) == (["<string>", "HELD"], "")


def test_train_polls_often_unless_the_user_says_otherwise(run):
    program = "import ray.train, os; print(os.environ['RAY_TRAIN_HEALTH_CHECK_INTERVAL_S'])"

    assert run(program) == (["0.1"], "")
    assert run(program, RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="5") == (["5"], "")


def test_an_untested_ray_warns_once_and_a_hook_that_it_lacks_is_named(run):
    newer = {"ray/_version.py": "version = '3.0'", "ray/rllib/__init__.py": "from ray._raylet import Novelty"}

    _, errors = run("import ray.train, ray.tune, ray.rllib", newer)

    assert errors.count("tested with the libraries of Ray 2.61.x, and this is Ray 3.0") == 1
    assert "Novelty" in errors.splitlines()[-1]


def test_a_library_whose_packages_are_missing_imports_as_before_and_names_them(run):
    printed, errors = run(
        "import sys; sys.modules['uvicorn'] = None; from ray import serve; print(1); serve.run()"
    )

    assert printed == ["1"]
    assert "uvicorn" in errors and "pip install 'aliquot[ray]'" in errors


@pytest.mark.parametrize(
    ("version", "fault", "named"),
    [
        ("2.49.2", "from ray._private.novelty import x", "ray._private.novelty"),
        ("2.49.2", "import ray; ray.put(novelty=1)", "novelty"),
        ("2.61.0", "import a_package_of_the_extra", "a_package_of_the_extra"),
    ],
)
def test_data_that_fails_to_load_imports_as_without_ray_and_a_use_says_why(run, version, fault, named):
    files = {
        "ray/_version.py": f"version = '{version}'",
        "ray/data/__init__.py": f"import ray.data.dataset\n{fault}",
        "ray/data/dataset.py": "",
    }

    printed, errors = run(
        "from ray.data.dataset import Dataset; import ray; print(Dataset.__name__); ray.data.range(1)", files
    )

    assert printed == ["Dataset"]
    assert named in errors.splitlines()[-1] and "pip install 'aliquot[ray]'" in errors.splitlines()[-1]


@pytest.mark.parametrize(
    ("rest", "variables", "whose"),
    [
        ("", {}, "aliquot.tune"),
        ("", {"ALIQUOT_TUNE": "ray"}, "ray.tune"),
        ("import ray.rllib", {}, "ray.tune"),
        ("def later(): from ray import train", {}, "ray.tune"),
    ],
)
def test_tune_is_aliquots_unless_rays_is_asked_for_or_needed(run, rest, variables, whose):
    assert run(f"from ray import tune\nprint(tune.__name__)\n{rest}", **variables) == ([whose], "")


def test_a_library_that_needs_rays_tune_is_refused_once_tune_is_aliquots(run):
    _, errors = run("from ray import tune; __import__('ray.rllib')")

    assert "ImportError: ray.rllib is built on Ray's Tune" in errors and "--tune ray" in errors


def test_workers_follow_a_driver_that_imports_a_library_after_init(run):
    program = """
        import ray, sys
        ray.init(num_cpus=1, object_store_memory=80_000_000)
        from ray import tune, train

        def look():
            was_preloaded = "ray.train" in sys.modules
            return was_preloaded, __import__("ray.tune").tune.__name__

        print(*ray.get(ray.remote(look).remote()))
    """

    assert run(program) == (["True", "ray.tune"], "")
    assert run(program, ALIQUOT_AUTO_PRELOAD="0") == (["False", "ray.tune"], "")


IN_A_WORKER = """
    import ray
    ray.init(num_cpus=1, object_store_memory=80_000_000)

    @ray.remote
    def load(*names):
        return [getattr(ray, name).__name__ for name in names]
"""


def test_a_worker_that_has_imported_train_is_refused_the_jobs_own_tune(run):
    _, errors = run(f"{IN_A_WORKER}\n    ray.tune; ray.get(load.remote('train', 'tune'))")

    assert "ImportError: ray.train is built on Ray's Tune" in errors


def test_a_driver_that_has_imported_train_has_chosen_for_its_workers(run):
    program = f"{IN_A_WORKER}\n    ray.train; print(*ray.get(load.remote('tune')), ray.tune.__name__)"

    assert run(program, ALIQUOT_AUTO_PRELOAD="0") == (["ray.tune", "ray.tune"], "")


def test_a_program_started_by_one_that_uses_train_keeps_its_own_tune_in_its_workers(run):
    program = f"{IN_A_WORKER}\n    print(ray.tune.__name__, *ray.get(load.remote('tune')))"

    assert run(program, ALIQUOT_PRELOAD="ray.data,ray.train,ray.tune") == (["aliquot.tune"] * 2, "")


AHEAD = """
    import os, psutil, ray, time
    from ray import train

    me = psutil.Process()
    while len(early := me.children(recursive=True)) < 2:  # The agent, and its fork server.
        time.sleep(0.01)
"""
on_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core gains nothing")


@on_two_cores
@pytest.mark.parametrize(
    ("change", "options", "kept"),
    [
        ("", "", ["True", "True", "None"]),
        ("", "runtime_env={'env_vars': {'RAY_SEEN': 'given'}}", ["True", "False", "given"]),
        pytest.param("os.environ['RAY_SEEN'] = 'set'", "", ["False", "False", "set"], marks=pytest.mark.slow),
        ("os.umask(0o751)", "", ["False", "False", "None"]),
    ],
)
def test_what_started_ahead_of_init_serves_unless_something_has_changed(run, change, options, kept):
    program = f"""{AHEAD}
    {change}
    ray.init(num_cpus=1, object_store_memory=80_000_000, {options})
    ancestors, seen = ray.get(ray.remote(lambda: (
        [each.pid for each in psutil.Process().parents()], os.environ.get("RAY_SEEN")
    )).remote())
    print(*(each.pid in ancestors for each in early), seen)
    """

    assert run(program) == (kept, "")


@on_two_cores
def test_what_started_ahead_ends_with_a_program_that_is_killed_before_init(run):
    pids, _ = run(f"{AHEAD}\n    print(*(each.pid for each in early), flush=True); me.kill()")

    assert len(pids) == 2
    eventually(lambda: not any(is_running(int(pid)) for pid in pids))


def test_nothing_starts_ahead_for_a_program_with_a_cluster_or_no_library_at_its_top_level(run):
    look = "import psutil; print(len(psutil.Process().children()))"

    assert run(f"import ray; from os import path as train; {look}") == (["0"], "")
    assert run(f"(lambda: exec('import ray.train'))(); {look}") == (["0"], "")
    assert run(f"import ray.train; {look}", RAY_ADDRESS="auto") == (["0"], "")
