# Packs bundles into balances: first fit in decreasing order, and bounded backtracking.

cdef enum:
    SEARCH_STEPS = 300_000  # Tries of a bundle on a site that one search may make once first fit has failed.
    KINDS_COMPARED = 64  # Bounds the passes whose cost is kinds times sites.

cdef struct BundleKind:  # Identical bundles of one group.
    const Demand* demand
    const vector[int64_t]* allowed
    vector[int64_t] indices  # Those that want a place, ascending.
    double weight  # Of its scarcest resource, the part that one bundle takes.
    double bulk  # Those parts, summed over its resources.

cdef struct PackSite:  # An account that bundles may be carved from.
    Account* account
    Balance* balance  # The account's own, or a copy when the question is "what if".
    int64_t node

cdef struct PackItem:  # One bundle that wants a place.
    BundleKind* kind
    PackSite* site  # NULL until it has one.
    int64_t device_rank  # For a part of a device, how that ranked before it.
    int64_t index
    Charge charge

cdef struct PackTotals:
    units_sum_t cpu
    units_sum_t gpu
    ordered_map[int, units_sum_t] others

cdef struct Packing:
    vector[BundleKind] kinds
    vector[PackItem] items  # Kin after kind, the hardest to place first.
    PackTotals needed
    bint is_restricted  # Whether any kind has a NodeSet,
    bint is_picky  # and whether any cares which card it gets.
    int64_t steps_left


cdef inline bint site_fits(const PackSite* site, const BundleKind* kind) noexcept:
    return balance_fits(site.balance, kind.demand) and allows_node(kind.allowed, site.node)


cdef int assign_item(PackItem* item, PackSite* site, int position=-1) except -1:
    """A fraction goes to the device at `position`, if one is given."""
    draft_charge(site.balance, item.kind.demand, &item.charge)
    if position >= 0:
        item.charge.shares[0] = share_at(&site.balance.slices, item.kind.demand, position)
        item.device_rank = slice_rank(&site.balance.slices[position], item.kind.demand)
    debit_balance(site.balance, &item.charge)
    item.site = site
    return 0


cdef void unassign_item(PackItem* item) noexcept:
    credit_balance(item.site.balance, &item.charge)
    item.site = NULL


cdef void unassign_items(Packing* packing) noexcept:
    cdef size_t i
    for i in range(packing.items.size()):
        if packing.items[i].site != NULL:
            unassign_item(&packing.items[i])


cdef int add_up_needs(Packing* packing) except -1:
    cdef const Demand* demand
    cdef units_sum_t count
    cdef size_t k, i
    for k in range(packing.kinds.size()):
        demand, count = packing.kinds[k].demand, packing.kinds[k].indices.size()
        packing.needed.cpu += 0 if demand.default_cpu else count * demand.cpu
        packing.needed.gpu += count * demand.gpu
        for i in range(demand.others.size()):
            packing.needed.others[demand.others[i].resource] += count * demand.others[i].units
    return 0


cdef bint stock_suffices(const PackSite* site, const PackSite* end, int resource, units_sum_t need) noexcept:
    while site != end and need > 0:
        need -= stock_free(site.balance, resource)
        site += 1
    return need <= 0


cdef bint sums_suffice(Packing* packing, const PackSite* begin, const PackSite* end) noexcept:
    cdef units_sum_t cpu = 0, gpu = 0
    cdef pair[int, units_sum_t] need
    cdef Py_ssize_t i
    for i in range(end - begin):
        cpu += cpu_available(begin[i].balance)
        gpu += begin[i].balance.gpu_free
    if cpu < packing.needed.cpu or gpu < packing.needed.gpu:
        return False
    for need in packing.needed.others:
        if not stock_suffices(begin, end, need.first, need.second):
            return False
    return True


cdef bint asks_at_least(const Demand* larger, const Demand* smaller) noexcept:
    cdef size_t i, j = 0
    for i in range(smaller.others.size()):
        while j < larger.others.size() and larger.others[j].resource < smaller.others[i].resource:
            j += 1
        if j == larger.others.size() or larger.others[j].resource != smaller.others[i].resource:
            return False
        if larger.others[j].units < smaller.others[i].units:
            return False
    if larger.default_cpu and not smaller.default_cpu and smaller.cpu:
        return False
    return larger.gpu >= smaller.gpu and larger.gpu_memory >= smaller.gpu_memory and larger.cpu >= smaller.cpu


cdef bint counts_suffice(Packing* packing, const PackSite* begin, const PackSite* end) noexcept:
    """Each kind needs room for its own bundles and for all that are larger: 0.6 and 0.7 never share."""
    cdef BundleKind* kind
    cdef BundleKind* other
    cdef int64_t wanted
    cdef size_t k, j
    cdef Py_ssize_t i
    for k in range(min(packing.kinds.size(), <size_t>KINDS_COMPARED)):
        kind, wanted = &packing.kinds[k], 0
        for j in range(packing.kinds.size()):
            other = &packing.kinds[j]
            if kind.allowed == NULL or kind.allowed == other.allowed:
                wanted += other.indices.size() if asks_at_least(other.demand, kind.demand) else 0
        for i in range(end - begin):
            if wanted and allows_node(kind.allowed, begin[i].node):
                wanted -= balance_capacity(begin[i].balance, kind.demand, wanted)
        if wanted:
            return False
    return True


cdef bint sites_are_alike(const Packing* packing, const PackSite* one, const PackSite* other) noexcept:
    """Whether no bundle of the group could tell them apart."""
    cdef const Balance* a = one.balance
    cdef const Balance* b = other.balance
    cdef const vector[int64_t]* allowed
    cdef pair[int, units_sum_t] need
    cdef size_t i
    if a.cpu_free != b.cpu_free or a.waives_default_cpu != b.waives_default_cpu:
        return False
    if a.slices.size() != b.slices.size():
        return False
    for i in range(a.slices.size()):
        if a.slices[i].free != b.slices[i].free:
            return False
        if packing.is_picky and not cards_are_alike(<Card*>a.slices[i].card, <Card*>b.slices[i].card):
            return False
    for need in (<Packing*>packing).needed.others:
        if stock_free(a, need.first) != stock_free(b, need.first):
            return False
    for i in range(packing.kinds.size() if packing.is_restricted else 0):
        allowed = packing.kinds[i].allowed
        if allows_node(allowed, one.node) != allows_node(allowed, other.node):
            return False
    return True


cdef bint assign_to_device(PackItem* item, PackSite* site, const PackItem* twin, int64_t least) except -1:
    """Assign a share to the fullest device with at `least` this rank. Those that tie are one choice."""
    cdef const vector[DeviceSlice]* slices = &site.balance.slices
    cdef const Demand* demand = item.kind.demand
    cdef int position = -1
    if twin != NULL and twin.site == site:  # Twins never go back to a device that one of them passed over.
        position = twin.charge.shares[0].position
        if not slice_fits(&slices[0][position], demand) or slice_rank(&slices[0][position], demand) < least:
            position, least = -1, max(least, twin.device_rank)
    if position < 0:
        position = tightest_slice(slices, demand, least)
    if position >= 0:
        assign_item(item, site, position)
    return position >= 0


cdef bint assign_next(Packing* packing, size_t i, PackSite* begin, PackSite* end) except -1:
    """Move item `i` to its next choice of site and device, or leave it without a place."""
    cdef PackItem* item = &packing.items[i]
    cdef PackItem* twin = item - 1 if i and (item - 1).kind == item.kind else NULL
    cdef PackSite* tried = item.site
    cdef PackSite* site = begin if twin == NULL else twin.site  # Identical bundles need only one order.
    if tried != NULL:
        unassign_item(item)
        site = tried + 1
        if wants_one_share(item.kind.demand) and assign_to_device(item, tried, twin, item.device_rank + 1):
            return True
    while site != end:
        packing.steps_left -= 1
        if site_fits(site, item.kind) and not (tried != NULL and sites_are_alike(packing, tried, site)):
            if not wants_one_share(item.kind.demand):
                assign_item(item, site)
                return True
            if assign_to_device(item, site, twin, 0):
                return True
        site += 1
    return False


cdef bint pack_first_fit(Packing* packing, PackSite* begin, PackSite* end) except -1:
    cdef int64_t steps_left = packing.steps_left
    cdef size_t i = 0
    while i < packing.items.size() and assign_next(packing, i, begin, end):
        i += 1
    packing.steps_left = steps_left  # One pass is always allowed.
    return i == packing.items.size()


cdef bint pack_backtracking(Packing* packing, PackSite* begin, PackSite* end) except -1:
    cdef Py_ssize_t i = 0, count = packing.items.size()
    while 0 <= i < count and packing.steps_left > 0:
        packing.steps_left -= 1
        i += 1 if assign_next(packing, i, begin, end) else -1
    return i == count
