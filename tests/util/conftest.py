import pytest

import aliquot
from tests.support import eventually


@pytest.fixture
def idle_gpus(runtime):
    """For a test that names devices: an earlier test's workers may still be ending."""
    eventually(lambda: aliquot.available_resources().get("GPU") == 4)
