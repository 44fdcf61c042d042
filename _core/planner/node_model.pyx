# The autoscaler's model of a node. It has no devices by name, but fills them as the ledger does.

from libc.stdint cimport INT64_MAX

cdef struct PlanItem:  # A kind of request.
    vector[int64_t] amounts  # One per resource, GPUs aside.
    int64_t whole
    vector[int64_t] shares  # Descending.
    int64_t gpu  # The sum of those two, in units.
    int64_t largest_share

cdef struct PlanCapacity:  # What a node has left.
    vector[int64_t] amounts
    int64_t whole
    vector[int64_t] partial  # Of each shared device, ascending.


cdef bint shares_are_parts(const PlanItem* item) noexcept:
    cdef size_t at
    for at in range(item.shares.size()):
        if not 0 < item.shares[at] < WHOLE_UNITS:
            return False
    return True


cdef int read_item(item, PlanItem* into) except -1:
    amounts, into.whole, into.shares = item[:3]
    if into.whole < 0 or min(amounts, default=0) < 0 or not shares_are_parts(into):
        raise ValueError(f"A request has a negative amount, or a share that is no part of one device: {item}")
    into.amounts = [min(amount, INT64_MAX) for amount in amounts]  # The sum over a group can be more.
    into.gpu = item[1] * WHOLE + sum(item[2])
    into.largest_share = max(item[2], default=0)
    return 0


cdef int read_capacity(free, PlanCapacity* into) except -1:
    into.amounts, into.whole, into.partial = free[:3]
    if into.whole < 0 or min(free[0] + free[2], default=0) < 0:
        raise ValueError(f"A node has a negative amount: {free}")
    return 0


cdef int check_resources(const PlanCapacity* free, const PlanItem* item) except -1:
    if free.amounts.size() != item.amounts.size():
        raise ValueError(f"A node has {free.amounts.size()} resources, and a request {item.amounts.size()}.")
    return 0


cdef inline bint may_fit(const PlanCapacity* free, const PlanItem* item) noexcept:
    """Exact, unless the item has several shares."""
    cdef int64_t widest = 0 if free.partial.empty() else free.partial[free.partial.size() - 1]
    cdef bint fits = item.whole + (item.largest_share > widest) <= free.whole
    cdef size_t at
    for at in range(item.amounts.size()):
        fits &= item.amounts[at] <= free.amounts[at]  # An early return would be hard to predict.
    return fits


cdef int64_t free_gpu(const PlanCapacity* free) noexcept:
    cdef int64_t gpu = free.whole * WHOLE_UNITS
    cdef size_t at
    for at in range(free.partial.size()):
        gpu += free.partial[at]
    return gpu


@cython.cdivision(True)
cdef int64_t most_by_sums(const PlanCapacity* free, const PlanItem* item, int64_t most) noexcept:
    """How many of the item fit, up to `most`, if the devices are taken as one."""
    cdef size_t at
    for at in range(item.amounts.size()):
        if <units_sum_t>item.amounts[at] * most > free.amounts[at]:
            most = free.amounts[at] // item.amounts[at]
    return min(most, free_gpu(free) // item.gpu) if item.gpu else most


@cython.cdivision(True)
cdef int64_t take_share(PlanCapacity* free, int64_t share, int64_t most) except -1:
    """Fill the fullest devices first."""
    cdef int64_t count, left = most
    cdef size_t at = 0
    while left and (at < free.partial.size() or free.whole):
        if at == free.partial.size():
            free.partial.push_back(WHOLE_UNITS)
            free.whole -= 1
        if share <= free.partial[at]:
            count = 1 if left == 1 else min(left, free.partial[at] // share)
            free.partial[at] -= count * share
            left -= count
        at += 1
    sort(free.partial.begin(), free.partial.end())
    return most - left


cdef bint take_all_shares(PlanCapacity* free, const PlanItem* item) except -1:
    cdef vector[int64_t] partial = free.partial
    cdef int64_t whole = free.whole
    cdef size_t at = 0
    if item.whole > whole:
        return False
    free.whole -= item.whole
    while at < item.shares.size() and take_share(free, item.shares[at], 1):
        at += 1
    if at < item.shares.size():
        free.whole, free.partial = whole, partial
    return at == item.shares.size()


@cython.cdivision(True)
cdef int64_t take_items(PlanCapacity* free, const PlanItem* item, int64_t most) except -1:
    """Put up to `most` of the item onto the node. Return how many went in."""
    cdef int64_t count = 0
    cdef size_t at
    if most <= 0:
        return 0
    most = may_fit(free, item) if most == 1 else most_by_sums(free, item, most)
    if item.shares.empty():
        count = min(most, free.whole // item.whole) if item.whole else most
        free.whole -= count * item.whole
    elif item.shares.size() == 1 and not item.whole:
        count = take_share(free, item.shares[0], most)
    else:
        while count < most and take_all_shares(free, item):
            count += 1
    for at in range(item.amounts.size()):
        free.amounts[at] -= item.amounts[at] * count
    return count


def take_from_capacity(free, item, int64_t most):
    cdef PlanCapacity left
    cdef PlanItem wanted
    read_capacity(free, &left)
    read_item(item, &wanted)
    check_resources(&left, &wanted)
    count = take_items(&left, &wanted, most)
    return count, tuple(left.amounts), left.whole, tuple(left.partial)
