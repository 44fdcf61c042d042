import pytest

from tests.dashboard.serving import dashboard
from tests.observe.conftest import address, job, occupy

__all__ = ["address", "job", "occupy"]


@pytest.fixture(scope="module")
def link(address):
    with dashboard("--address", address) as (_, link):
        yield link
