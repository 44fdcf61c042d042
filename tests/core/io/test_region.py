"""Writes into mapped memory, at the sizes where the way of copying changes."""

import os
import random

import pytest

from aliquot._core import Pickled, Region, memfd_create

MIB = 1 << 20
NOISE = random.Random(0).randbytes(33 * MIB)


@pytest.fixture
def region():
    fd = memfd_create("test")
    os.ftruncate(fd, len(NOISE))
    yield Region.map(fd, 0, len(NOISE), shared=True)
    os.close(fd)


@pytest.mark.parametrize("size", [0, 1, 8 * MIB - 1, 8 * MIB, 8 * MIB + 1, 16 * MIB + 63, 32 * MIB + 4097])
@pytest.mark.parametrize("offset", [0, 33])
def test_a_write_changes_its_range_and_nothing_else_however_it_is_aligned(region, size, offset):
    data = NOISE[:size]

    Pickled.of_bytes(data).write_into(region, offset)

    written = bytes(region)
    is_exact = written == bytes(offset) + data + bytes(region.size - offset - size)
    assert is_exact  # Named first, or a failure would print 33 MiB.


def test_a_write_past_the_end_is_refused(region):
    with pytest.raises(ValueError, match="do not fit"):
        Pickled.of_bytes(NOISE).write_into(region, 1)
