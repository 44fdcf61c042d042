# Learns what GPU requests look like, and from that how much of a node's free GPUs could still be used.
#
# A node's free GPUs lie in pieces: each part-used device, and all the untouched ones as one. A piece is
# worth its size times the chance that a request fits both it and the node's free CPUs. Weng et al.,
# "Beware of Fragmentation" (USENIX ATC 2023), ask that of the next request. Here any of the next several
# will do, and GPUs that the node's CPUs could not feed, at the usual ratio, are taken off.

cdef extern from "<algorithm>" nogil:
    const int64_t* first_above "std::upper_bound"(const int64_t* first, const int64_t* last, int64_t value)

cdef enum:
    MIX_SIZES = 128  # Distinct (CPU, GPU) requests remembered. The rarest makes way for a new one.
    MIX_HALF_LIFE = 4096  # In requests, so that the mix follows a changing workload.
    MIX_REFRESH = 128  # The most requests between two workings of the table.
    MIX_HORIZON = 50  # How many requests a piece waits for, on average, before it counts as stranded.
    MIX_LARGEST_PIECE = 1024  # In devices. A larger one is as likely to fit a request as this.

cdef struct RequestMix:
    ordered_map[int64_pair, double] weights  # By (CPU, GPU).
    int64_t seen
    int64_t tabulate_at
    double gpu_per_cpu  # Infinite while no request has asked for CPUs.
    vector[int64_t] cpu_levels
    vector[unsigned char] gpu_level  # By `piece_slot`: how many of the GPU amounts seen fit that piece.
    size_t row_length
    vector[float] chance  # [CPU level][GPU level]: that a request within the horizon fits both.


cdef int learn_request(RequestMix* mix, const Charge* charge) except -1:
    cdef int64_t gpu = charge.shares.size() * charge.shares[0].units
    cdef int64_pair size = int64_pair(charge.cpu, gpu)
    cdef pair[int64_pair, double] entry
    if mix.weights.size() == MIX_SIZES and not mix.weights.count(size):
        forget_rarest_request(mix)
    mix.weights[size] += 1
    mix.seen += 1
    if mix.seen % MIX_HALF_LIFE == 0:
        for entry in mix.weights:
            mix.weights[entry.first] = entry.second / 2
    return 0


cdef void forget_rarest_request(RequestMix* mix) noexcept:
    cdef pair[int64_pair, double] entry, rarest
    rarest.second = INFINITY
    for entry in mix.weights:
        if entry.second < rarest.second:
            rarest = entry
    mix.weights.erase(rarest.first)


cdef inline size_t piece_slot(int64_t units) noexcept:
    if units <= WHOLE_UNITS:
        return units
    return WHOLE_UNITS + min(units // WHOLE_UNITS, <int64_t>MIX_LARGEST_PIECE)


cdef inline size_t cpu_level(const RequestMix* mix, int64_t cpu) noexcept:
    cdef const int64_t* levels = mix.cpu_levels.const_data()
    return first_above(levels, levels + mix.cpu_levels.size(), cpu) - levels


cdef int list_mix_levels(RequestMix* mix) except -1:
    cdef pair[int64_pair, double] entry
    cdef size_t slot
    mix.cpu_levels.clear()
    mix.gpu_level.assign(WHOLE_UNITS + MIX_LARGEST_PIECE + 1, 0)
    for entry in mix.weights:
        if mix.cpu_levels.empty() or mix.cpu_levels.back() != entry.first.first:
            mix.cpu_levels.push_back(entry.first.first)
        mix.gpu_level[piece_slot(entry.first.second)] = 1
    for slot in range(1, mix.gpu_level.size()):
        mix.gpu_level[slot] += mix.gpu_level[slot - 1]
    mix.row_length = mix.gpu_level.back() + 1
    return 0


@cython.cdivision(True)
cdef int tabulate_mix(RequestMix* mix) except -1:
    cdef pair[int64_pair, double] entry
    cdef double total = 0, cpu = 0, gpu = 0
    cdef size_t cell
    list_mix_levels(mix)
    for entry in mix.weights:
        total += entry.second
        cpu += entry.second * entry.first.first
        gpu += entry.second * entry.first.second
    mix.gpu_per_cpu = gpu / cpu if cpu else INFINITY
    mix.chance.assign((mix.cpu_levels.size() + 1) * mix.row_length, 0)
    for entry in mix.weights:
        cell = cpu_level(mix, entry.first.first) * mix.row_length
        mix.chance[cell + mix.gpu_level[piece_slot(entry.first.second)]] += entry.second / total
    for cell in range(mix.chance.size()):
        if cell % mix.row_length:
            mix.chance[cell] += mix.chance[cell - 1]
    for cell in range(mix.row_length, mix.chance.size()):
        mix.chance[cell] += mix.chance[cell - mix.row_length]
    for cell in range(mix.chance.size()):  # The horizon is taken to be geometrically distributed.
        mix.chance[cell] = MIX_HORIZON * mix.chance[cell] / (1 + (MIX_HORIZON - 1) * mix.chance[cell])
    mix.tabulate_at = mix.seen + min(mix.seen, <int64_t>MIX_REFRESH)
    return 0


cdef inline double piece_worth(const RequestMix* mix, const float* chances, int64_t units) noexcept:
    return units * <double>chances[mix.gpu_level[piece_slot(units)]]


cdef double usable_gpu(
    const RequestMix* mix, const Balance* balance, int64_t cpu, int64_t gpu, int shared
) noexcept:
    """The worth of the free GPUs without `cpu` and `gpu`: of the device `shared`, or whole ones."""
    cdef int64_t cpu_left = cpu_available(balance) - cpu
    cdef const float* chances = &mix.chance[cpu_level(mix, cpu_left) * mix.row_length]
    cdef int64_t free, untouched = 0 if shared >= 0 else -gpu
    cdef double worth = 0
    cdef int position
    for position in range(<int>balance.slices.size()):
        free = balance.slices[position].free - (gpu if position == shared else 0)
        if free == WHOLE_UNITS:
            untouched += free
        else:
            worth += piece_worth(mix, chances, free)
    worth += piece_worth(mix, chances, untouched)
    if mix.gpu_per_cpu < INFINITY:
        worth -= max(0.0, balance.gpu_free - gpu - cpu_left * mix.gpu_per_cpu)
    return worth


cdef int64_t usable_gpu_lost(const RequestMix* mix, const Balance* balance, const Demand* demand) noexcept:
    """Rounded to units, so that nodes which differ only by rounding error tie."""
    cdef DeviceShare share = DeviceShare(-1, <int>demand.gpu)
    if wants_one_share(demand):
        share = one_share(&balance.slices, demand)
    cdef double left = usable_gpu(mix, balance, demand.cpu, share.units, share.position)
    return <int64_t>floor(usable_gpu(mix, balance, 0, 0, -1) - left + 0.5)
