import json
import logging
import os

import pytest

import aliquot
from tests.support import SMALL_STORE, eventually


@aliquot.remote
def ask(question):
    return question(aliquot.get_runtime_context())


@aliquot.remote
class Trainer:
    def log(self):
        logging.getLogger("train").debug("step %d", 3, extra={"loss": 0.5})
        return aliquot.get_runtime_context().get_task_function_name()


@pytest.fixture(scope="module", autouse=True)
def _runtime_that_logs():
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    aliquot.shutdown()
    aliquot.init(
        num_cpus=2,
        num_gpus=1,
        object_store_memory=SMALL_STORE,
        logging_config=aliquot.LoggingConfig("JSON", "DEBUG", ["name"]),
    )
    root.handlers[:], root.level = handlers, level
    yield
    aliquot.shutdown()


def test_the_context_says_which_function_runs_and_in_which_environment():
    renamed = ask.options(name="other", num_gpus=1, runtime_env={"env_vars": {"A": "1"}})
    name, env, devices, session = aliquot.get(
        renamed.remote(
            lambda it: (
                it.get_task_function_name(),
                it.get_runtime_env_string(),
                it.get_accelerator_ids(),
                it.get_session_name(),
            )
        )
    )
    assert (name, json.loads(env)["env_vars"]["A"]) == (f"{__name__}.ask", "1")
    assert (devices["GPU"], devices["TPU"]) == (["0"], [])
    assert session == aliquot.get_runtime_context().get_session_name()


def test_the_older_names_give_the_same_ids_as_objects():
    context = aliquot.get_runtime_context()
    with pytest.deprecated_call():
        assert context.node_id.hex() == context.get_node_id()
        assert context.get() == {
            "namespace": context.namespace,
            "job_id": context.job_id,
            "node_id": context.node_id,
        }
        assert context.current_placement_group_id.is_nil()
    ref = ask.remote(lambda it: it.get()["task_id"])
    assert aliquot.get(ref) == ref.task_id()


def test_a_forwarded_device_list_yields_to_the_grant(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    forwarding = ask.options(num_gpus=1, runtime_env={"env_vars": {"CUDA_VISIBLE_DEVICES": "4,6"}})
    assert aliquot.get(forwarding.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"])) == "0"


def test_a_workers_log_record_has_the_level_the_extra_fields_and_the_ids(capfd):
    trainer = Trainer.remote()
    function = aliquot.get(trainer.log.remote())
    line = eventually(
        lambda: next((each for each in capfd.readouterr().err.split("\n") if "step 3" in each), "")
    )
    record = json.loads(line[line.index("{") :])
    assert (record["levelname"], record["name"], record["loss"]) == ("DEBUG", "train", 0.5)
    assert (record["actor_id"], record["task_func_name"]) == (trainer._actor_id.hex(), function)
    assert function == f"{__name__}.Trainer.log"


@pytest.mark.parametrize(
    "wrong", [{"encoding": "XML"}, {"log_level": "LOUD"}, {"additional_log_standard_attrs": ["colour"]}]
)
def test_a_wrong_logging_config_is_refused(wrong):
    with pytest.raises(ValueError, match=r"XML|LOUD|colour"):
        aliquot.LoggingConfig(**wrong)
