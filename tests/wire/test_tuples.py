import pickle
import typing

import pytest

from aliquot._wire import tuples


class Quick(tuples.NamedTuple):
    """A docstring."""

    lease: int
    count: int = 1
    name: str = ""


class Standard(typing.NamedTuple):
    """A docstring."""

    lease: int
    count: int = 1
    name: str = ""


@pytest.mark.parametrize(
    "use",
    [
        lambda kind: (kind(3), kind(3, name="a"), kind(name="a", count=2, lease=3)),
        lambda kind: (kind(3).lease, kind(3, 4).count, kind(3)._asdict()),
        lambda kind: (kind(3)._replace(name="a"), kind._make([1, 2, "b"]).name),
        lambda kind: (kind._fields, kind._field_defaults, kind.__match_args__, kind.__annotations__),
        lambda kind: (repr(kind(3)).removeprefix(kind.__name__), kind.__doc__, kind.__module__),
        lambda kind: (copy := pickle.loads(pickle.dumps(kind(3, 4))), type(copy) is kind),
    ],
)
def test_a_quick_named_tuple_behaves_as_a_standard_one(use):
    assert use(Quick) == use(Standard)


@pytest.mark.parametrize(
    "misuse",
    [Quick, lambda: Quick(3, other=1), lambda: Quick._make([1]), lambda: Quick(3)._replace(other=1)],
)
def test_wrong_fields_are_refused(misuse):
    with pytest.raises(TypeError):
        misuse()
