import json
import os
import sys
import warnings

import msgpack
import pytest

from aliquot._runtime_env import merge
from aliquot.runtime_env import RuntimeEnv, RuntimeEnvConfig


def test_variables_add_up_and_other_keys_replace(tmp_path):
    parent = merge({}, {"env_vars": {"A": "parent", "B": "parent"}, "working_dir": ".", "py_modules": [json]})

    child = merge(parent, RuntimeEnv(env_vars={"B": "child"}, working_dir=tmp_path, py_modules=[], pip=None))

    assert child == {"env_vars": {"A": "parent", "B": "child"}, "working_dir": str(tmp_path)}
    assert parent["working_dir"] == os.getcwd()


def test_a_merged_environment_is_plain_data_that_can_be_given_again():
    given = {"nsight": "default", "worker_process_setup_hook": lambda: 1, "py_executable": "a 'b c'"}
    merged = merge({}, {**given, "config": RuntimeEnvConfig(eager_install=False)})

    assert merge({}, msgpack.unpackb(msgpack.packb(merged))) == merged


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"image_uri": "trainer:1"}, "inside that image"),
        ({"pip": "torch"}, "cannot be read.*give a list"),
        ({"pip": [1]}, "list of strings"),
        ({"pip": {"packages": ["a"], "pip_chek": True}}, "Did you mean 'pip_check'"),
        ({"uv": {"uv_check": True}}, "no 'packages'"),
        ({"pip": ["a"], "uv": ["b"]}, "both 'pip' and 'uv'"),
        ({"conda": {"dependencies": ["pip"]}}, "conda env create"),
        ({"config": {"setup_timeout_seconds": 0}}, "-1 for no limit"),
        ({"billing": object()}, "JSON"),
        ({"env_vars": {"RANK": 0}}, "Write 'RANK': '0'"),
        ({"env_vars": {"A=B": ""}}, "cannot set 'A=B'"),
        ({"working_dir": "no/such/folder"}, "does not exist"),
        ({"working_dir": __file__}, "Give a folder"),
        ({"working_dir": "s3://bucket/code.zip"}, "Download it"),
        ({"py_modules": "package"}, "must be a list"),
        ({"py_modules": [sys]}, "not a top-level module"),
        ({"py_executable": "'python"}, "not a command"),
        ({"worker_process_setup_hook": "setup"}, "package.module.function"),
        ("env_vars", "must be a dict"),
    ],
)
def test_a_bad_environment_is_refused_with_the_fix(env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        merge({}, env)


def test_a_sites_own_key_is_carried_and_only_a_misspelt_one_warns():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert merge({}, {"billing": {"team": "vision"}, "tier": 0}) == {
            "billing": {"team": "vision"},
            "tier": 0,
        }
    with pytest.warns(UserWarning, match="Did you mean 'env_vars'"):
        assert merge({}, {"env_var": {"A": "1"}}) == {"env_var": {"A": "1"}}


def test_a_childs_way_of_installing_replaces_its_parents():
    parent = merge({}, {"pip": ["a"], "py_executable": "python"})

    assert merge(parent, {"uv": ["b"], "conda": "train"}) == {"uv": {"packages": ["b"]}, "conda": "train"}


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_requirements_file_is_read_with_those_that_it_includes(tmp_path, start, end):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/base.txt").write_text("-c pins.txt\nbase")
    lines = ["first", "", "# a note \\", "-r more/base.txt  # shared", "last==1 \\", "--hash=sha256:00"]
    (file := tmp_path / "requirements.txt").write_bytes((start + end.join(lines)).encode())
    packages = ["first", f"-c {tmp_path}/more/pins.txt", "base", "last==1 --hash=sha256:00"]

    assert RuntimeEnv(pip=str(file)).pip_config() == {"packages": packages}
    assert RuntimeEnv(uv={"packages": file}).uv_config() == {"packages": packages}
