import signal
import uuid

import pytest

import aliquot
from tests.support import SMALL_STORE


@pytest.fixture(autouse=True, scope="session")
def _clean_environment():
    """Tests start their own runtimes, on logical GPUs, whatever the shell that runs them has set."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores Ctrl-C.
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RAY_ADDRESS", "ALIQUOT_ADDRESS", "OMP_NUM_THREADS", "SLURM_JOB_ID"):
            patch.delenv(name, raising=False)
        patch.setenv("ALIQUOT_SCOPE", uuid.uuid4().hex)  # Neither find nor stop anyone else's clusters.
        yield


@pytest.fixture
def start():
    """`start(num_gpus=2)` gives the test a runtime of its own."""

    def start(**options):
        aliquot.shutdown()
        return aliquot.init(**{"num_cpus": 2, "num_gpus": 0, "object_store_memory": SMALL_STORE, **options})

    yield start
    aliquot.shutdown()


@pytest.fixture(scope="module")
def _module_runtime():
    yield
    aliquot.shutdown()


@pytest.fixture
def runtime(_module_runtime):
    """Four CPUs and four GPUs, shared by a module's tests, which give back what they take."""
    if not aliquot.is_initialized():
        aliquot.init(num_cpus=4, num_gpus=4, object_store_memory=SMALL_STORE)
