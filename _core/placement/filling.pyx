# Packs by filling one site after another as tightly as a short search can.
#
# First fit gives a GPU node's CPUs to bundles that need no GPU, or pairs shares that leave gaps. In a
# large group such a mistake lies too far back for backtracking to reach.

cdef enum:
    FILL_CHOICES = 128  # Bundles taken out again while looking for one tightest fill.
    FILL_WHOLE_GPUS = -2  # What is filled: these two, or the position of a device to fill with fractions.
    FILL_WITHOUT_GPUS = -1

cdef struct Filling:
    Packing* packing
    vector[size_t] next_item  # By kind: its first item without a place,
    vector[size_t] end_item  # and the end of its items.
    vector[size_t] chosen  # The kinds of the fill that is being tried, ascending.
    size_t unassigned


cdef bint fill_takes(const PackSite* site, int part, const BundleKind* kind) noexcept:
    cdef int64_t gpu = kind.demand.gpu
    if part == FILL_WHOLE_GPUS:
        return gpu >= WHOLE_UNITS and site_fits(site, kind)
    if part == FILL_WITHOUT_GPUS:
        return gpu == 0 and site_fits(site, kind)
    if not (wants_one_share(kind.demand) and slice_fits(&site.balance.slices[part], kind.demand)):
        return False
    return site_fits(site, kind)


cdef int fill_push(Filling* filling, PackSite* site, int part, size_t kind) except -1:
    assign_item(&filling.packing.items[filling.next_item[kind]], site, part)
    filling.next_item[kind] += 1
    filling.chosen.push_back(kind)
    return 0


cdef size_t fill_pop(Filling* filling) noexcept:
    cdef size_t kind = filling.chosen.back()
    filling.chosen.pop_back()
    filling.next_item[kind] -= 1
    unassign_item(&filling.packing.items[filling.next_item[kind]])
    return kind


cdef int fill_tightly(Filling* filling, PackSite* site, int part) except -1:
    """Assign the bulkiest choice of bundles that is found; of equals, the one with the hardest kinds."""
    cdef Packing* packing = filling.packing
    cdef vector[size_t] best
    cdef double bulk = 0, best_bulk = -1
    cdef size_t kind = 0, choices = 0
    cdef bint is_left
    while True:
        while kind < packing.kinds.size():
            packing.steps_left -= 1
            is_left = filling.next_item[kind] < filling.end_item[kind]
            if is_left and fill_takes(site, part, &packing.kinds[kind]):
                fill_push(filling, site, part, kind)
                bulk += packing.kinds[kind].bulk
            else:
                kind += 1
        if bulk > best_bulk + 1e-12:  # Sums in another order differ by rounding.
            best, best_bulk = filling.chosen, bulk
        if filling.chosen.empty() or choices == FILL_CHOICES or packing.steps_left <= 0:
            break
        kind = fill_pop(filling)
        bulk -= packing.kinds[kind].bulk
        kind, choices = kind + 1, choices + 1
    while not filling.chosen.empty():
        fill_pop(filling)
    for kind in best:
        fill_push(filling, site, part, kind)
    filling.chosen.clear()
    filling.unassigned -= best.size()
    return 0


cdef bint pack_site_by_site(Packing* packing, PackSite* site, PackSite* end) except -1:
    cdef Filling filling
    cdef size_t kind
    cdef int position
    filling.packing, filling.unassigned = packing, 0
    for kind in range(packing.kinds.size()):
        filling.next_item.push_back(filling.unassigned)
        filling.unassigned += packing.kinds[kind].indices.size()
        filling.end_item.push_back(filling.unassigned)
    while site != end and filling.unassigned:
        fill_tightly(&filling, site, FILL_WHOLE_GPUS)
        for position in range(<int>site.balance.slices.size()):
            fill_tightly(&filling, site, position)
        fill_tightly(&filling, site, FILL_WITHOUT_GPUS)
        site += 1
    return filling.unassigned == 0


cdef bint pack_items(Packing* packing, PackSite* begin, PackSite* end) except -1:
    """Assign every item to these sites, the earlier ones first, or assign none."""
    if pack_first_fit(packing, begin, end):
        return True
    unassign_items(packing)
    if packing.steps_left <= 0 or not counts_suffice(packing, begin, end):
        return False
    if packing.kinds.size() <= KINDS_COMPARED and pack_site_by_site(packing, begin, end):
        return True
    unassign_items(packing)
    if pack_backtracking(packing, begin, end):
        return True
    unassign_items(packing)
    return False
