"""What frameworks read from remote functions, actor classes and ids. None of it needs a runtime."""

import pickle
import sys

import pytest

import aliquot
from aliquot import exceptions
from aliquot._signature import signature_of
from aliquot.actor import ActorClassInheritanceException


@aliquot.remote(num_gpus=0.5, runtime_env={"env_vars": {"A": "1"}})
class Engine:
    LIMIT = 3

    @aliquot.method
    def step(self):
        """Advance."""


def test_an_actor_class_shows_its_methods_options_and_plain_class():
    assert {name for name in dir(Engine) if name[0] != "_"} == {"LIMIT", "step", "bind", "options", "remote"}
    assert Engine.step.__doc__ == "Advance."
    assert Engine._default_options == {"num_gpus": 0.5, "runtime_env": {"env_vars": {"A": "1"}}}
    metadata = Engine.options(num_cpus=2).__ray_metadata__
    assert (metadata.num_cpus, metadata.max_restarts) == (2, None)
    assert metadata.modified_class().step() is None


def test_default_options_can_be_changed_in_place():
    copy = Engine.options()
    copy._default_options.update(num_gpus=1)
    assert (copy.__ray_metadata__.num_gpus, Engine.__ray_metadata__.num_gpus) == (1, 0.5)


def test_classes_carry_their_public_names():
    assert type(Engine).__module__ == "aliquot.actor"
    assert type(aliquot.remote(print)).__module__ == "aliquot.remote_function"


def test_misuse_of_the_decorators_is_refused():
    with pytest.raises(ActorClassInheritanceException):

        class Derived(Engine): ...

    with pytest.raises(TypeError, match="by name"):
        aliquot.method(2)


@pytest.mark.parametrize("kind", [aliquot.ActorID, aliquot.JobID, aliquot.NodeID, aliquot.TaskID])
def test_an_id_survives_each_of_its_forms(kind):
    id = kind.from_random()
    assert id == kind.from_hex(id.hex()) == kind(id.binary()) == pickle.loads(pickle.dumps(id))
    assert (len(id.binary()), id.is_nil(), kind.nil().is_nil()) == (kind.size(), False, True)
    with pytest.raises(ValueError, match="bytes"):
        kind.from_hex("ab")


def test_an_actors_error_keeps_its_details_when_pickled():
    cause = exceptions.RayTaskError("Engine.__init__", "Traceback", KeyError(), actor_id="0a")
    error = pickle.loads(pickle.dumps(exceptions.ActorDiedError(cause)))
    assert (error.actor_id, error.actor_init_failed) == ("0a", True)
    assert "Engine.__init__" in error.error_msg
    assert exceptions.RuntimeEnvSetupError("no such package").error_message == "no such package"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Earlier Pythons evaluate annotations at once")
def test_an_annotation_may_name_what_was_never_imported():
    namespace = {}
    exec("def step(batch: Tensor) -> Tensor: ...", namespace)
    assert list(signature_of(namespace["step"]).parameters) == ["batch"]
    with pytest.raises(TypeError, match="batch"):
        aliquot.remote(namespace["step"]).bind()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Earlier Pythons evaluate annotations at once")
def test_a_function_whose_annotation_names_nothing_is_sent_and_left_as_it_was(runtime):
    def double(x: OnlyForTypeCheckers):  # noqa: F821
        return 2 * x

    annotate = double.__annotate__
    assert aliquot.get(aliquot.remote(double).remote(2)) == 4
    assert double.__annotate__ is annotate
