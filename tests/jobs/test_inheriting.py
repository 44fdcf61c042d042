import json

import pytest

from aliquot._client.submitted import CONFIG_VARIABLE, OVERRIDE_VARIABLE, inherit
from aliquot.job_config import JobConfig


@pytest.fixture(autouse=True)
def _in_a_job(monkeypatch):
    env = {"working_dir": "/job", "env_vars": {"A": "job"}}
    monkeypatch.setenv(CONFIG_VARIABLE, json.dumps({"runtime_env": env, "metadata": {"job_name": "one"}}))


def test_the_settings_of_init_add_to_the_jobs():
    env, metadata = inherit({"working_dir": None, "env_vars": {"A": "job", "B": "init"}}, {"team": "rl"})

    assert env == {"working_dir": "/job", "env_vars": {"A": "job", "B": "init"}}
    assert metadata == {"job_name": "one", "team": "rl"}


def test_different_values_are_refused_by_name_unless_init_may_win(monkeypatch):
    own = {"working_dir": "/init", "env_vars": {"A": "init"}}
    with pytest.raises(ValueError, match=r"working_dir, env_vars\['A'\]"):
        inherit(own, {})
    monkeypatch.setenv(OVERRIDE_VARIABLE, "1")
    assert inherit(own, {})[0] == own


def test_a_new_runtime_is_not_asked_for_the_snapshots_of_the_jobs_cluster(monkeypatch):
    assert inherit(None, {}, starts_runtime=True)[0]["working_dir"] == "/job"
    monkeypatch.setenv(CONFIG_VARIABLE, json.dumps({"runtime_env": {"working_dir": "snapshot://1/job"}}))
    assert "working_dir" in inherit(None, {})[0]
    assert "working_dir" not in inherit(None, {}, starts_runtime=True)[0]


@pytest.mark.parametrize("text", ["{", "[1]", '{"runtime_env": 3}'])
def test_a_variable_that_holds_no_configuration_is_named(monkeypatch, text):
    monkeypatch.setenv(CONFIG_VARIABLE, text)
    with pytest.raises(ValueError, match=CONFIG_VARIABLE):
        inherit(None, {})


@pytest.mark.parametrize(
    "setting", [{"jvm_options": ["-X"]}, {"code_search_path": ["/"]}, {"default_actor_lifetime": "detached"}]
)
def test_a_job_config_refuses_by_name_what_it_cannot_honour(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        JobConfig(**setting)
