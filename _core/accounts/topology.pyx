# Chooses whole devices that are close to one another: joined by NVLink, or else on one NUMA node.

cdef struct DeviceChoice:
    uint64_t positions  # One bit for each.
    int64_t within  # Affinities among the chosen devices,
    int64_t broken  # and between them and the free devices that are left.


cdef inline bint has_bit(uint64_t bits, size_t position) noexcept:
    return bits >> position & 1


cdef DeviceChoice grow_choice(
    const vector[DeviceSlice]* slices, uint64_t left, size_t first, int64_t count
) noexcept:
    """Begin with one of the devices in `left`, and keep adding the one that is closest to those chosen."""
    cdef DeviceChoice choice = DeviceChoice(0, 0, 0)
    cdef int64_t pull[MOST_WEIGHED_CARDS]
    cdef size_t position, added, nearest = first
    for position in range(slices.size()):
        pull[position] = 0
    for _ in range(count):
        added = nearest
        choice.positions |= <uint64_t>1 << added
        choice.within += pull[added]
        left &= ~choice.positions
        for position in range(slices.size()):
            if has_bit(left, position):
                pull[position] += affinity(slices[0][added].card, slices[0][position].card)
                if nearest == added or pull[position] > pull[nearest]:
                    nearest = position
    for position in range(slices.size()):
        choice.broken += pull[position] * has_bit(left, position)
    return choice


cdef int pick_close_devices(
    const vector[DeviceSlice]* slices, const Demand* demand, vector[DeviceShare]* shares
) except -1:
    """Of equally close choices, take the one that leaves the closest devices for later requests."""
    cdef DeviceChoice choice, best = DeviceChoice(0, -1, 0)
    cdef uint64_t fitting = 0
    cdef size_t position
    for position in range(slices.size()):
        fitting |= <uint64_t>slice_fits(&slices[0][position], demand) << position
    for position in range(slices.size()):
        if has_bit(fitting, position):
            choice = grow_choice(slices, fitting, position, demand.gpu // WHOLE_UNITS)
            if choice.within > best.within or (choice.within == best.within and choice.broken < best.broken):
                best = choice
    for position in range(slices.size()):
        if has_bit(best.positions, position):
            shares.push_back(DeviceShare(position, WHOLE_UNITS))
    return 0


cdef Distance least_distance(const vector[DeviceSlice]* slices, const Demand* demand) noexcept:
    """How close the whole devices for a request could be. A node that says nothing is one NUMA node."""
    cdef Distance least = FAR_APART
    cdef const Card* card
    cdef int64_t linked, near
    cdef size_t i, j
    if slices.empty():
        return least
    if not slices[0][0].card.is_among_uneven:
        if are_linked(slices[0][0].card, slices.back().card):
            return ONE_ISLAND
        return ONE_NUMA_NODE if slices[0][0].card.numa == slices.back().card.numa else FAR_APART
    for i in range(slices.size()):
        card, linked, near = slices[0][i].card, 0, 0
        for j in range(i, slices.size()):
            if slice_fits(&slices[0][j], demand):
                linked += WHOLE_UNITS * are_linked(card, slices[0][j].card)
                near += WHOLE_UNITS * (card.numa == slices[0][j].card.numa)
        if linked >= demand.gpu:
            return ONE_ISLAND
        if near >= demand.gpu:
            least = ONE_NUMA_NODE
    return least


cdef Demand whole_devices(int64_t count) noexcept:
    cdef Demand demand
    demand.serial = demand.cpu = demand.gpu_memory = 0
    demand.default_cpu = demand.is_picky = False
    demand.gpu = count * WHOLE_UNITS
    return demand
