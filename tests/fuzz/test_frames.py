import random

import pytest

from tests.fuzz import targets

ODD_VALUES = (
    None,
    True,
    -1,
    0,
    2**64 - 1,
    -(2**63),
    15_000,
    0.5,
    "",
    "GPU",
    b"",
    (),
    (1,),
    (("GPU", -1),),
    {},
)


def with_one_field_replaced(value):
    yield from ODD_VALUES
    if isinstance(value, tuple):
        for position, item in enumerate(value):
            for other in with_one_field_replaced(item):
                yield (*value[:position], other, *value[position + 1 :])


@pytest.mark.parametrize("number", range(len(targets.CORPUS)))
def test_no_odd_value_in_any_field_reaches_other_clients(number):
    frames = targets.decode(targets.CORPUS[number], 100)
    targets.serve(frames)

    for position, frame in enumerate(frames):
        for changed in with_one_field_replaced(frame):
            targets.serve([*frames[:position], changed, *frames[position + 1 :]])


def test_damaged_bytes_are_refused_or_read_the_same_however_they_are_cut():
    rng = random.Random(0)
    for _ in range(1000):
        data = bytearray(rng.choice(targets.CORPUS))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        targets.check(bytes(data))
