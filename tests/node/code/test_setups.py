import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import aliquot
from aliquot._runtime_env.archives import MAX_BYTES
from aliquot.exceptions import RuntimeEnvSetupError


@pytest.fixture
def run(runtime):
    return lambda env, function: aliquot.get(aliquot.remote(runtime_env=env)(function).remote())


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_code_and_files_in_the_environment_reach_a_worker_and_its_child(run, tmp_path):
    for name in ["work dir/local.py", "libs/package/__init__.py", "single/lone.py"]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("# empty")
    with zipfile.ZipFile(tmp_path / "built.whl", "w") as wheel:
        wheel.writestr("wheeled.py", "")
    modules = [tmp_path / name for name in ["libs/package", "single/lone.py", "built.whl"]]

    def use():
        exec(imports := "import local, package, lone, wheeled")
        return os.listdir(), subprocess.call([sys.executable, "-c", imports], cwd="/")

    files, status = run({"working_dir": tmp_path / "work dir", "py_modules": modules}, use)

    assert "local.py" in files
    assert status == 0


def test_the_hook_runs_after_the_variables_are_set_and_before_the_task(run):
    env = {"env_vars": {"A": "1"}, "worker_process_setup_hook": lambda: os.environ.update(B=os.environ["A"])}

    assert run(env, lambda: os.environ["B"]) == "1"


def test_a_child_task_inherits_its_parents_environment(run):
    child = aliquot.remote(runtime_env={"env_vars": {"B": "2"}})(lambda: os.environ["A"] + os.environ["B"])

    assert run({"env_vars": {"A": "1"}}, lambda: aliquot.get(child.remote())) == "12"


def test_a_variable_can_extend_an_inherited_one(run):
    env = {"env_vars": {"PATH": "/first:${PATH}", "PLAIN": "$5 for $nobody${NOT_SET}"}}

    assert run(env, lambda: os.environ["PATH"]) == f"/first:{os.environ['PATH']}"
    assert run(env, lambda: os.environ["PLAIN"]) == "$5 for $nobody"


def test_a_pythonpath_in_the_variables_comes_before_installed_packages(run, tmp_path):
    (tmp_path / "numpy.py").write_text("patched = True")
    env = {"env_vars": {"PYTHONPATH": f"{tmp_path}:${{PYTHONPATH}}"}}

    assert run(env, lambda: __import__("numpy").patched)


def test_py_executable_and_nsight_start_the_worker(run, tmp_path):
    python = script(tmp_path / "my python", f'VIA="$VIA python" exec {sys.executable} "$@"')
    script(tmp_path / "nsys", 'VIA="nsys $1 $2 $3 $4"; shift 4; VIA=$VIA exec "$@"')
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env = {"py_executable": python, "nsight": {"o": "'worker_%p'", "stats": "true"}, "env_vars": path}

    assert run(env, lambda: os.environ["VIA"]) == "nsys profile -o worker_%p --stats=true python"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"py_executable": "/no/such/python"}, "/no/such/python"),
        ({"worker_process_setup_hook": lambda: 1 / 0}, "ZeroDivisionError"),
        ({"preload_modules": ["no_such_module"]}, "no_such_module"),
    ],
)
def test_an_environment_that_cannot_be_set_up_fails_the_call(run, env, message):
    with pytest.raises(RuntimeEnvSetupError, match=message):
        run(env, lambda: None)


def test_a_conda_environment_is_found_by_name_and_activated(run, tmp_path):
    prefix = tmp_path / "envs/train"
    for folder in ("bin", "conda-meta", "etc/conda/activate.d"):
        (prefix / folder).mkdir(parents=True)
    script(prefix / "bin/python", f'exec {sys.executable} "$@"')
    (prefix / "etc/conda/activate.d/cuda.sh").write_text("export CUDA_HOME=$CONDA_PREFIX/cuda")
    (prefix / "conda-meta/state").write_text('{"env_vars": {"STORED": "1"}}')
    variables = {"MAMBA_ROOT_PREFIX": str(tmp_path), "PATH": os.environ["PATH"]}

    def look():
        return shutil.which("python"), os.environ["CUDA_HOME"], os.environ["STORED"]

    assert run({"conda": "train", "env_vars": variables}, look) == (
        f"{prefix}/bin/python",
        f"{prefix}/cuda",
        "1",
    )
    with pytest.raises(RuntimeEnvSetupError, match=r"no conda environment 'trian'. It has .*train"):
        run({"conda": "trian", "env_vars": variables}, look)


def test_a_zip_file_is_a_working_dir_and_one_at_an_address_loses_its_wrapper(run, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "code.zip", "w") as zipped:
        zipped.writestr("repo-main/prompts.txt", "")

    assert run({"working_dir": path}, lambda: os.listdir()) == ["repo-main"]
    assert run({"working_dir": path.as_uri()}, lambda: os.listdir()) == ["prompts.txt"]


def test_a_workers_own_environment_names_the_same_copy_when_it_is_given_again(run, tmp_path):
    def nest():
        own = json.loads(json.dumps(aliquot.get_runtime_context().runtime_env))
        child = aliquot.remote(runtime_env={**own, "env_vars": {"A": "1"}})(lambda: os.getcwd())
        return os.getcwd(), aliquot.get(child.remote()), own["billing"]

    mine, childs, billing = run({"working_dir": tmp_path, "billing": {"teams": ["vision"]}}, nest)

    assert mine == childs != str(tmp_path)
    assert billing == {"teams": ["vision"]}


def test_a_folder_past_the_limit_is_used_in_place_with_a_warning(run, tmp_path):
    (tmp_path / "weights").touch()
    os.truncate(tmp_path / "weights", MAX_BYTES + 1)

    with pytest.warns(UserWarning, match="excludes.*in place"):
        assert run({"working_dir": tmp_path}, lambda: os.getcwd()) == str(tmp_path)


def test_a_snapshot_that_the_cluster_lacks_is_refused_at_once(run):
    with pytest.raises(RuntimeEnvSetupError, match="does not have snapshot://00/job"):
        run({"working_dir": "snapshot://00/job"}, lambda: None)
