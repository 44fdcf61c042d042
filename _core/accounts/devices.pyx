# GPUs, counted per device. A request is a fraction of one device or a whole number of devices.

cdef struct DeviceSlice:  # What a node or a bundle has of one device.
    int device
    int owned
    int free

cdef struct DeviceShare:  # What one charge takes of one slice.
    int position  # Among the slices of the balance that was charged.
    int units


cdef int fullest_slice(const vector[DeviceSlice]* slices, int64_t at_least) noexcept:
    """The position of the fullest device with `at_least` free, or -1."""
    cdef int position, free, best = -1, best_free = WHOLE_UNITS + 1
    for position in range(<int>slices.size()):
        free = slices[0][position].free
        if at_least <= free < best_free:  # Ties keep the first.
            best, best_free = position, free
    return best


cdef bint slices_fit(const vector[DeviceSlice]* slices, int64_t gpu) noexcept:
    cdef int64_t each = min(gpu, <int64_t>WHOLE_UNITS)
    cdef size_t position
    for position in range(slices.size()):
        if slices[0][position].free >= each:
            gpu -= each
            if gpu == 0:
                return True
    return False


@cython.cdivision(True)
cdef int64_t slices_capacity(const vector[DeviceSlice]* slices, int64_t gpu) noexcept:
    """How many requests for `gpu` fit together."""
    cdef int64_t each = min(gpu, <int64_t>WHOLE_UNITS), shares = 0
    cdef size_t position
    for position in range(slices.size()):
        shares += slices[0][position].free // each
    return shares // (gpu // each)


cdef int pick_shares(const vector[DeviceSlice]* slices, int64_t gpu, vector[DeviceShare]* shares) except -1:
    """Choose the devices for a request that fits: the fullest for a fraction, else the first untouched."""
    cdef int position = 0
    shares.clear()
    if 0 < gpu < WHOLE_UNITS:
        shares.push_back(DeviceShare(fullest_slice(slices, gpu), <int>gpu))
        return 0
    while gpu > 0:
        if slices[0][position].free == WHOLE_UNITS:
            shares.push_back(DeviceShare(position, WHOLE_UNITS))
            gpu -= WHOLE_UNITS
        position += 1
    return 0
