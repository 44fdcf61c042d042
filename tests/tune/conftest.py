import pytest

import aliquot
from tests.support import SMALL_STORE


@pytest.fixture(scope="module")
def slurm_job():
    """A runtime of six CPUs and the three GPUs 4, 6 and 7."""
    aliquot.shutdown()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
        aliquot.init(num_cpus=6, num_gpus=3, resources={"licence": 1}, object_store_memory=SMALL_STORE)
    yield
    aliquot.shutdown()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps sweeps that name no storage_path out of the real home folder."""
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path
