import os

import psutil
import pytest

from tests.node.harness import Harness


@pytest.fixture
async def node():
    """A supervisor, which must leave no process or descriptor, and break no promise on the way."""
    children, descriptors = set(psutil.Process().children()), set(os.listdir("/proc/self/fd"))
    harness = Harness()
    yield harness
    await harness.supervisor.close()
    assert harness.faults == []
    assert sorted(harness.exits) == harness.spawned
    assert set(psutil.Process().children()) <= children
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
