# The autoscaler's model of a node. It has no devices by name, but fills them as the ledger does.

from libc.stdint cimport INT64_MAX

cdef struct PlanItem:  # A kind of request.
    vector[int64_t] amounts  # One per resource, GPUs aside.
    int64_t whole
    vector[int64_t] shares  # Descending.
    int64_t gpu  # The sum of those two, in units.
    int64_t largest_share

cdef struct PlanRoom:  # What a node has left.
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


cdef int read_room(room, PlanRoom* into) except -1:
    into.amounts, into.whole, into.partial = room
    if into.whole < 0 or min(room[0] + room[2], default=0) < 0:
        raise ValueError(f"A room has a negative amount: {room}")
    return 0


cdef int check_resources(const PlanRoom* room, const PlanItem* item) except -1:
    if room.amounts.size() != item.amounts.size():
        raise ValueError(f"A room has {room.amounts.size()} resources, and a request {item.amounts.size()}.")
    return 0


cdef inline bint room_may_fit(const PlanRoom* room, const PlanItem* item) noexcept:
    """Exact, unless the item has several shares."""
    cdef int64_t widest = 0 if room.partial.empty() else room.partial[room.partial.size() - 1]
    cdef bint fits = item.whole + (item.largest_share > widest) <= room.whole
    cdef size_t at
    for at in range(item.amounts.size()):
        fits &= item.amounts[at] <= room.amounts[at]  # An early return would be hard to predict.
    return fits


cdef int64_t room_gpu(const PlanRoom* room) noexcept:
    cdef int64_t gpu = room.whole * WHOLE_UNITS
    cdef size_t at
    for at in range(room.partial.size()):
        gpu += room.partial[at]
    return gpu


@cython.cdivision(True)
cdef int64_t most_by_sums(const PlanRoom* room, const PlanItem* item, int64_t most) noexcept:
    """How many of the item fit, up to `most`, if the devices are taken as one."""
    cdef size_t at
    for at in range(item.amounts.size()):
        if <units_sum_t>item.amounts[at] * most > room.amounts[at]:
            most = room.amounts[at] // item.amounts[at]
    return min(most, room_gpu(room) // item.gpu) if item.gpu else most


@cython.cdivision(True)
cdef int64_t take_share(PlanRoom* room, int64_t share, int64_t most) except -1:
    """Fill the fullest devices first."""
    cdef int64_t count, left = most
    cdef size_t at = 0
    while left and (at < room.partial.size() or room.whole):
        if at == room.partial.size():
            room.partial.push_back(WHOLE_UNITS)
            room.whole -= 1
        if share <= room.partial[at]:
            count = 1 if left == 1 else min(left, room.partial[at] // share)
            room.partial[at] -= count * share
            left -= count
        at += 1
    sort(room.partial.begin(), room.partial.end())
    return most - left


cdef bint take_all_shares(PlanRoom* room, const PlanItem* item) except -1:
    cdef vector[int64_t] partial = room.partial
    cdef int64_t whole = room.whole
    cdef size_t at = 0
    if item.whole > whole:
        return False
    room.whole -= item.whole
    while at < item.shares.size() and take_share(room, item.shares[at], 1):
        at += 1
    if at < item.shares.size():
        room.whole, room.partial = whole, partial
    return at == item.shares.size()


@cython.cdivision(True)
cdef int64_t take_items(PlanRoom* room, const PlanItem* item, int64_t most) except -1:
    """Put up to `most` of the item into the room. Return how many went in."""
    cdef int64_t count = 0
    cdef size_t at
    if most <= 0:
        return 0
    most = room_may_fit(room, item) if most == 1 else most_by_sums(room, item, most)
    if item.shares.empty():
        count = min(most, room.whole // item.whole) if item.whole else most
        room.whole -= count * item.whole
    elif item.shares.size() == 1 and not item.whole:
        count = take_share(room, item.shares[0], most)
    else:
        while count < most and take_all_shares(room, item):
            count += 1
    for at in range(item.amounts.size()):
        room.amounts[at] -= item.amounts[at] * count
    return count


def take_from_room(room, item, int64_t most):
    cdef PlanRoom left
    cdef PlanItem wanted
    read_room(room, &left)
    read_item(item, &wanted)
    check_resources(&left, &wanted)
    count = take_items(&left, &wanted, most)
    return count, tuple(left.amounts), left.whole, tuple(left.partial)
