# Amounts: integers in units of 1/10,000, converted once from what the user typed.

cimport cython
from libc.math cimport INFINITY, fabs, floor
from libc.stdint cimport int64_t, uint64_t
from libcpp.algorithm cimport sort
from libcpp.map cimport map as ordered_map
from libcpp.pair cimport pair
from libcpp.queue cimport priority_queue
from libcpp.set cimport set as ordered_set
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

import numbers
import operator

cdef extern from *:
    # A sum over nodes or bundles can pass 64 bits: 1,000 nodes with 1 TB of memory each do.
    ctypedef long long units_sum_t "__int128"

cdef enum:
    WHOLE_UNITS = 10_000

WHOLE = WHOLE_UNITS
MAX_AMOUNT = 10**14  # 100 TB of memory. Nine such amounts, in units, still fit 64 bits.

cdef double DOUBLE_EPSILON = 2.0**-52
cdef double SINGLE_EPSILON = 2.0**-22  # Twice the type's own, to allow for one step of arithmetic.
cdef double ARITHMETIC_SLACK = 1e-6  # In units. 1 - 0.9999 is short of one unit by far more than epsilon.


def to_units(amount, str what):
    """Convert a user's amount, rounding down. `what` names it in the error."""
    check_amount(amount, what)
    units = units_rounded_down(amount)
    if units == 0 and amount != 0:
        raise ValueError(
            f"{what} is {amount}, but the smallest amount that can be granted is 0.0001. "
            f"Ask for 0, or for at least 0.0001."
        )
    return units


def to_gpu_units(amount, str what):
    """As `to_units`, and refuse an amount above 1 that is not whole."""
    units = to_units(amount, what)
    if not is_gpu_amount(units):
        raise ValueError(
            f"{what} is {amount}, but a GPU amount is a fraction of one device or a whole number of "
            f"devices. Ask for {units // WHOLE} or {units // WHOLE + 1}, or for at most 1."
        )
    return units


def from_units(units):
    """The amount as a user reads it. Sums past 64 bits are welcome."""
    return units / WHOLE


cdef inline bint is_gpu_amount(int64_t units) noexcept:
    return units < WHOLE_UNITS or units % WHOLE_UNITS == 0


cdef check_amount(amount, str what):
    if isinstance(amount, bool) or not is_real_number(amount):
        raise TypeError(
            f"{what} is {amount!r}, a {type(amount).__name__}, but an amount must be a number. "
            f"Pass an int or a float, such as 1 or 0.5."
        )
    if is_not_a_number(amount):
        raise ValueError(f"{what} is {amount}, which is not a number. Pass an amount such as 1 or 0.5.")
    if amount < 0:
        raise ValueError(f"{what} is {amount}, but an amount cannot be negative. Pass 0 or more.")
    # A narrow NumPy type overflows when it is compared with the limit, so it is widened first.
    if (float(amount) if hasattr(amount, "itemsize") else amount) > MAX_AMOUNT:
        raise ValueError(f"{what} is {amount}, but the largest amount is {MAX_AMOUNT:,}. Pass at most that.")


cdef bint is_real_number(amount) except -1:
    if isinstance(amount, (int, float)) or isinstance(amount, numbers.Real):
        return True
    return isinstance(amount, numbers.Number) and hasattr(amount, "is_nan")  # Decimal is not a Real.


cdef bint is_not_a_number(amount) except -1:
    return amount.is_nan() if hasattr(amount, "is_nan") else amount != amount


cdef int64_t units_rounded_down(amount) except -1:
    if isinstance(amount, float):
        return binary_float_units(amount, DOUBLE_EPSILON)
    if isinstance(amount, int) or isinstance(amount, numbers.Integral):
        return int(amount) * WHOLE
    if isinstance(amount, numbers.Rational) or not isinstance(amount, numbers.Real):
        return exact_units(amount)
    if getattr(amount, "itemsize", 8) >= 8 or float(amount).is_integer():
        return binary_float_units(float(amount), DOUBLE_EPSILON)
    # NumPy prints a narrow float as the shortest decimal that gives it back: what the user typed.
    return binary_float_units(float(str(amount)), SINGLE_EPSILON)


cdef int64_t exact_units(amount) except -1:
    if float(amount) < 1e-5:  # The ratio of Decimal("1e-999999999") would take hours to write out.
        return 0
    numerator, denominator = amount.as_integer_ratio()
    return numerator * WHOLE // denominator


cdef int64_t binary_float_units(double amount, double epsilon) noexcept:
    """Round down, unless the amount is a whole number of units as nearly as its type can say."""
    cdef double wholes = floor(amount)
    cdef double rest = (amount - wholes) * WHOLE_UNITS
    cdef double nearest = floor(rest + 0.5)
    cdef bint is_exact = fabs(rest - nearest) <= max(ARITHMETIC_SLACK, amount * epsilon * WHOLE_UNITS)
    return <int64_t>wholes * WHOLE_UNITS + <int64_t>(nearest if is_exact else floor(rest))
