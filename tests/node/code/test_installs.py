import os
import shutil
import subprocess
import sys
from importlib import import_module, metadata, util

import pytest

import aliquot
from aliquot._node.code.pip_settings import for_uv, read_pip_settings
from aliquot.cluster_utils import Cluster
from aliquot.exceptions import RuntimeEnvSetupError
from tests.node.code.wheels import endless_build, wheel
from tests.support import eventually, is_running

OFFLINE = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}


@aliquot.remote(num_cpus=0.5)
def call(function, *arguments):
    return function(*arguments)


def submit(env, function, *arguments):
    env = {**env, "env_vars": {**OFFLINE, **env.get("env_vars", {})}}
    return call.options(runtime_env=env).remote(function, *arguments)


def run(env, function, *arguments):
    return aliquot.get(submit(env, function, *arguments))


def test_packages_are_installed_once_on_top_of_the_drivers(runtime, tmp_path, capfd):
    (job := tmp_path / "job").mkdir()
    (job / "requirements.txt").write_text("reward\npathspec==0.0.1")
    wheel(tmp_path, "reward", requires=["numpy"])  # No index has NumPy: the driver's must do.
    wheel(tmp_path, "pathspec", "0.0.1")
    (tmp_path / "pip.conf").write_text(f"[install]\nfind-links =\n  /no/such/folder\n  {tmp_path}")
    env = {"pip": ["-r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/requirements.txt"]}
    settings = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf")}

    def look():
        versions = import_module("pathspec").__version__, metadata.version("pathspec")
        child = subprocess.call(["python", "-c", "import aliquot, numpy, reward"])
        return sys.prefix, versions, metadata.distribution("numpy").locate_file(""), child

    other = shutil.copytree(job, tmp_path / "another job with the same requirements")
    refs = [submit({**env, "env_vars": settings, "working_dir": folder}, look) for folder in (job, other)]
    first, second = aliquot.get(refs)

    assert first == second
    assert first[1:] == (("0.0.1", "0.0.1"), metadata.distribution("numpy").locate_file(""), 0)
    assert run({}, lambda: util.find_spec("reward")) is None
    eventually(lambda: "+ reward==1.0" in capfd.readouterr().err)


def test_a_failed_install_gives_tasks_and_actors_the_installers_last_lines(runtime):
    env = {"uv": ["no-such-reward"], "env_vars": OFFLINE}

    @aliquot.remote(runtime_env=env, max_restarts=-1)
    class Judge:
        def score(self):
            return 1

    for ref in (submit(env, os.getpid), submit(env, os.getpid), Judge.remote().score.remote()):
        with pytest.raises(RuntimeEnvSetupError, match=r"(?s)last lines.*no-such-reward"):
            aliquot.get(ref)


@pytest.mark.slow
def test_a_rebuilt_wheel_is_installed_anew_and_pips_own_options_go_to_pip(runtime, tmp_path):
    pytest.importorskip("pip")
    for rate in (1, 20):
        path = wheel(tmp_path, "recipe", requires=["absent"], source=f"RATE = {rate}")
        env = {"pip": {"packages": [path], "pip_install_options": ["--no-deps", "--no-compile"]}}
        assert run({**env, "env_vars": {"RUN": str(rate)}}, lambda: import_module("recipe").RATE) == rate


@pytest.mark.slow
def test_a_check_names_what_is_missing_and_not_what_the_driver_has(runtime, tmp_path):
    path = wheel(tmp_path, "needy", requires=["absent", "numpy"])
    asked = {"packages": [path], "uv_pip_install_options": ["--no-deps"], "uv_check": True}

    with pytest.raises(RuntimeEnvSetupError, match="`needy` requires `absent`") as error:
        run({"uv": asked}, os.getpid)

    assert "`needy` requires `numpy`" not in str(error.value) and "broken" not in str(error.value)


@pytest.mark.slow
def test_an_install_past_its_time_limit_fails(runtime, tmp_path):
    with pytest.raises(RuntimeEnvSetupError, match="setup_timeout_seconds"):
        run({"pip": [endless_build(tmp_path)], "config": {"setup_timeout_seconds": 1}}, os.getpid)


@pytest.mark.slow
def test_a_full_cache_drops_only_environments_that_are_not_in_use(start, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_RUNTIME_ENV_PIP_CACHE_SIZE_GB", "0")
    start()
    envs = [{"uv": [wheel(tmp_path, name)], "env_vars": OFFLINE} for name in ("kept", "dropped", "newest")]

    @aliquot.remote
    class Resident:
        def where(self):
            return sys.prefix, os.getpid()

    kept, dropped = (Resident.options(runtime_env=env).remote() for env in envs[:2])
    (kept_folder, _), (dropped_folder, pid) = aliquot.get([kept.where.remote(), dropped.where.remote()])
    aliquot.kill(dropped)
    eventually(lambda: not is_running(pid))

    run(envs[2], os.getpid)

    assert (os.path.exists(kept_folder), os.path.exists(dropped_folder)) == (True, False)
    assert run(envs[1], lambda: import_module("dropped").__version__) == "1.0"


@pytest.mark.slow
def test_an_install_begins_at_init_and_ends_with_its_job(tmp_path):
    aliquot.shutdown()
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 1}) as cluster:
        aliquot.init(cluster.address, runtime_env={"pip": [endless_build(tmp_path)], "env_vars": OFFLINE})
        eventually((tmp_path / "pid").exists, 60)

        aliquot.shutdown()

        eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_pips_index_settings_reach_uv(tmp_path):
    (file := tmp_path / "pip.conf").write_bytes(
        b"\xef\xbb\xbf[global]\r\nindex-url = https://old.test/simple\r\ntrusted-host = a.test b.test\r\n"
        b"[install]\r\nindex_url = https://u:p%40@new.test/simple\r\npre = true\r\ntimeout = 5"
    )
    found = read_pip_settings({"PIP_CONFIG_FILE": str(file), "PIP_TIMEOUT": "60"})
    settings = {name: found[name] for name in ("index-url", "trusted-host", "pre", "timeout")}

    options, variables = for_uv(settings, ["tqdm"])

    assert options == ["--pre", "--trusted-host=a.test", "--trusted-host=b.test"]
    assert variables == {"UV_INDEX_URL": "https://u:p%40@new.test/simple", "UV_HTTP_TIMEOUT": "60"}
    assert "UV_INDEX_URL" not in for_uv(settings, ["--index-url https://own.test", "tqdm"])[1]
