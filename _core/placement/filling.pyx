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
    vector[size_t] next_item  # By kin: its first item without a place,
    vector[size_t] end_item  # and the end of its items.
    vector[size_t] chosen  # The kins of the fill that is being tried, ascending.
    size_t unseated


cdef bint fill_takes(const PackSite* site, int part, const BundleKin* kin) noexcept:
    cdef int64_t gpu = kin.demand.gpu
    if part == FILL_WHOLE_GPUS:
        return gpu >= WHOLE_UNITS and site_fits(site, kin)
    if part == FILL_WITHOUT_GPUS:
        return gpu == 0 and site_fits(site, kin)
    return 0 < gpu < WHOLE_UNITS and gpu <= site.balance.slices[part].free and site_fits(site, kin)


cdef int fill_push(Filling* filling, PackSite* site, int part, size_t kin) except -1:
    seat_item(&filling.packing.items[filling.next_item[kin]], site, part)
    filling.next_item[kin] += 1
    filling.chosen.push_back(kin)
    return 0


cdef size_t fill_pop(Filling* filling) noexcept:
    cdef size_t kin = filling.chosen.back()
    filling.chosen.pop_back()
    filling.next_item[kin] -= 1
    unseat_item(&filling.packing.items[filling.next_item[kin]])
    return kin


cdef int fill_tightly(Filling* filling, PackSite* site, int part) except -1:
    """Seat the bulkiest choice of bundles that is found; of equals, the one with the hardest kins."""
    cdef Packing* packing = filling.packing
    cdef vector[size_t] best
    cdef double bulk = 0, best_bulk = -1
    cdef size_t kin = 0, choices = 0
    while True:
        while kin < packing.kins.size():
            packing.steps_left -= 1
            if filling.next_item[kin] < filling.end_item[kin] and fill_takes(site, part, &packing.kins[kin]):
                fill_push(filling, site, part, kin)
                bulk += packing.kins[kin].bulk
            else:
                kin += 1
        if bulk > best_bulk + 1e-12:  # Sums in another order differ by rounding.
            best, best_bulk = filling.chosen, bulk
        if filling.chosen.empty() or choices == FILL_CHOICES or packing.steps_left <= 0:
            break
        kin = fill_pop(filling)
        bulk -= packing.kins[kin].bulk
        kin, choices = kin + 1, choices + 1
    while not filling.chosen.empty():
        fill_pop(filling)
    for kin in best:
        fill_push(filling, site, part, kin)
    filling.chosen.clear()
    filling.unseated -= best.size()
    return 0


cdef bint pack_site_by_site(Packing* packing, PackSite* site, PackSite* end) except -1:
    cdef Filling filling
    cdef size_t kin
    cdef int position
    filling.packing, filling.unseated = packing, 0
    for kin in range(packing.kins.size()):
        filling.next_item.push_back(filling.unseated)
        filling.unseated += packing.kins[kin].indices.size()
        filling.end_item.push_back(filling.unseated)
    while site != end and filling.unseated:
        fill_tightly(&filling, site, FILL_WHOLE_GPUS)
        for position in range(<int>site.balance.slices.size()):
            fill_tightly(&filling, site, position)
        fill_tightly(&filling, site, FILL_WITHOUT_GPUS)
        site += 1
    return filling.unseated == 0


cdef bint pack_items(Packing* packing, PackSite* begin, PackSite* end) except -1:
    """Seat every item on these sites, the earlier ones first, or seat none."""
    if pack_first_fit(packing, begin, end):
        return True
    unseat_items(packing)
    if packing.steps_left <= 0 or not counts_suffice(packing, begin, end):
        return False
    if packing.kins.size() <= KINS_COMPARED and pack_site_by_site(packing, begin, end):
        return True
    unseat_items(packing)
    if pack_backtracking(packing, begin, end):
        return True
    unseat_items(packing)
    return False
