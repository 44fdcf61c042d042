import math
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from aliquot._core import MAX_AMOUNT, WHOLE, from_units, to_gpu_units, to_units


@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        (0, 0),
        (-0.0, 0),
        (3, 30_000),
        (0.57, 5_700),
        (1 / 3, 3_333),
        (2 / 3, 6_666),
        (0.99999, 9_999),
        (1 - 0.9, 1_000),
        (1 - 0.9999, 1),
        (123_456_789.57, 1_234_567_895_700),
        (Fraction(2, 3), 6_666),
        (Fraction(57, 100), 5_700),
        (Decimal("0.57"), 5_700),
        (Decimal("0.56999999999999999999"), 5_699),
        (np.int8(100), 1_000_000),
        (np.uint64(2**40), 2**40 * WHOLE),
        (np.float64(0.57), 5_700),
        (np.longdouble(0.57), 5_700),
        (np.float32(1) - np.float32(0.6), 4_000),
        (np.float32(2**34), 2**34 * WHOLE),
        (np.float16(0.57), 5_700),
        (np.float16(2), 20_000),
        (MAX_AMOUNT, MAX_AMOUNT * WHOLE),
        (float(MAX_AMOUNT), MAX_AMOUNT * WHOLE),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_amount_is_rounded_down_to_what_was_meant(amount, expected):
    assert to_units(amount, "num_cpus") == expected


@pytest.mark.parametrize("kind", [float, np.float32])
def test_every_four_digit_decimal_is_exact(kind):
    assert [to_units(kind(n / WHOLE), "x") for n in range(WHOLE + 1)] == list(range(WHOLE + 1))


@pytest.mark.parametrize("kind", [float, np.float32])
def test_n_shares_of_one_nth_fit_one_gpu(kind):
    assert [n for n in range(1, WHOLE + 1) if to_gpu_units(kind(1 / n), "x") != WHOLE // n] == []


@pytest.mark.parametrize(
    ("amount", "cause"),
    [
        (0.00009, "smallest"),
        (5e-324, "smallest"),
        (Fraction(1, 10_001), "smallest"),
        (Decimal("1e-999999999"), "smallest"),
        (-1, "negative"),
        (-math.inf, "negative"),
        (math.nan, "not a number"),
        (np.float32("nan"), "not a number"),
        (Decimal("sNaN"), "not a number"),
        (math.inf, "largest"),
        (Decimal("1e999999999"), "largest"),
        (MAX_AMOUNT + 1, "largest"),
        (10**400, "largest"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_impossible_amount_is_refused_with_its_name_and_cause(amount, cause):
    with pytest.raises(ValueError, match=f"num_cpus is .*{cause}"):
        to_units(amount, "num_cpus")


@pytest.mark.parametrize("amount", [True, np.True_, "1", None, 1j, [1], np.ones(1)], ids=repr)
def test_what_is_not_a_number_is_refused(amount):
    with pytest.raises(TypeError, match=r"num_gpus is .*must be a number"):
        to_units(amount, "num_gpus")


def test_a_gpu_amount_above_one_must_be_whole():
    assert to_gpu_units(2.0, "num_gpus") == 2 * WHOLE
    with pytest.raises(ValueError, match=r"num_gpus is 1\.5.*Ask for 1 or 2"):
        to_gpu_units(1.5, "num_gpus")


def test_units_read_back_as_typed_even_past_64_bits():
    assert from_units(5_700) == 0.57
    assert from_units(10**24) == 1e20


def test_converting_imports_no_numpy():
    code = "import sys, aliquot._core as c; c.to_units(0.5, 'x'); print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
