# GPUs, counted per device. A request is a fraction of one device, bytes of one, or whole devices.

cdef struct DeviceSlice:  # What a node or a bundle has of one device.
    int device
    short owned  # 0 once the device has failed. The slice stays, as charges know it by its position.
    short free
    const Card* card

cdef struct DeviceShare:  # What one charge takes of one slice.
    int position  # Among the slices of the balance that was charged.
    int units


cdef inline bint wants_one_share(const Demand* demand) noexcept:
    return 0 < demand.gpu < WHOLE_UNITS


cdef inline bint slice_fits(const DeviceSlice* slice, const Demand* demand) noexcept:
    return share_of(slice.card, demand) <= slice.free


cdef int fullest_slice(const vector[DeviceSlice]* slices, int64_t at_least) noexcept:
    """The position of the fullest device with `at_least` free, or -1."""
    cdef int position, free, best = -1, best_free = WHOLE_UNITS + 1
    for position in range(<int>slices.size()):
        free = slices[0][position].free
        if at_least <= free < best_free:  # Ties keep the first.
            best, best_free = position, free
    return best


cdef inline int64_t slice_rank(const DeviceSlice* slice, const Demand* demand) noexcept:
    """Lower for a device with less left, in the request's own terms. Equal only for like devices."""
    cdef int64_t scale = (slice.card.memory >> 20) + 1 if demand.gpu_memory else 1
    return (slice.free * scale << 16) + slice.card.kind


cdef int tightest_slice(const vector[DeviceSlice]* slices, const Demand* demand, int64_t least_rank) noexcept:
    """The position of the device that ranks lowest, from `least_rank` up, of those that fit; or -1."""
    cdef int position, best = -1
    cdef int64_t rank, best_rank = 0
    for position in range(<int>slices.size()):
        if slice_fits(&slices[0][position], demand):
            rank = slice_rank(&slices[0][position], demand)
            if least_rank <= rank and (best < 0 or rank < best_rank):
                best, best_rank = position, rank
    return best


cdef DeviceShare share_at(const vector[DeviceSlice]* slices, const Demand* demand, int position) noexcept:
    return DeviceShare(position, share_of(slices[0][position].card, demand))


cdef inline DeviceShare one_share(const vector[DeviceSlice]* slices, const Demand* demand) noexcept:
    """For a fraction or bytes that fit."""
    if demand.is_picky:
        return share_at(slices, demand, tightest_slice(slices, demand, 0))
    return DeviceShare(fullest_slice(slices, demand.gpu), <int>demand.gpu)


cdef bint slices_fit(const vector[DeviceSlice]* slices, const Demand* demand) noexcept:
    cdef int64_t wanted = demand.gpu
    cdef size_t position
    for position in range(slices.size()):
        if slice_fits(&slices[0][position], demand):
            wanted -= WHOLE_UNITS
            if wanted <= 0:
                return True
    return False


@cython.cdivision(True)
cdef int64_t slices_capacity(const vector[DeviceSlice]* slices, const Demand* demand) noexcept:
    """How many such requests fit together."""
    cdef int64_t shares = 0
    cdef size_t position
    for position in range(slices.size()):
        shares += slices[0][position].free // share_of(slices[0][position].card, demand)
    return shares // max(demand.gpu // WHOLE_UNITS, <int64_t>1)


cdef int pick_shares(
    const vector[DeviceSlice]* slices, const Demand* demand, vector[DeviceShare]* shares
) except -1:
    """Choose the devices for a request that fits: the fullest for a share, else close untouched ones."""
    cdef int64_t wanted = demand.gpu
    cdef int position = 0
    shares.clear()
    if wants_one_share(demand):
        shares.push_back(one_share(slices, demand))
        return 0
    if wanted and slices[0][0].card.is_among_uneven:
        return pick_close_devices(slices, demand, shares)
    while wanted > 0:
        if slice_fits(&slices[0][position], demand):
            shares.push_back(DeviceShare(position, WHOLE_UNITS))
            wanted -= WHOLE_UNITS
        position += 1
    return 0
