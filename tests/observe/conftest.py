import itertools

import pytest

import aliquot
from aliquot._client.queries import ask
from aliquot._wire import queries
from tests.observe.work import runtime_elsewhere
from tests.support import Gate


@pytest.fixture(scope="module")
def address():
    """Another program's embedded runtime, with two CPUs and two GPUs."""
    with runtime_elsewhere(num_cpus=2, num_gpus=2, labels={"zone": "a"}) as address:
        yield address


@pytest.fixture
def job(address):
    """Joins the module's runtime. Leaving it ends all that the test has made."""
    aliquot.shutdown()
    aliquot.init(address)
    yield
    ask(queries.ReportPlan(None))
    aliquot.shutdown()


@pytest.fixture
def occupy(tmp_path):
    """`occupy(hold)` starts a call that takes two gates, and returns its reference once it runs."""
    gate, numbers = Gate(tmp_path / "release"), itertools.count()

    def occupy(function):
        entered = Gate(tmp_path / f"entered-{next(numbers)}")
        ref = function.remote(entered, gate)
        entered.wait()
        return ref

    occupy.release = gate.open
    return occupy
