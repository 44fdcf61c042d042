# Once the search has said which bundles go to a site, decides which of its untouched devices each gets.

ctypedef PackItem* PackItemPointer


cdef bint item_is_served_first(const PackItemPointer& one, const PackItemPointer& other) noexcept:
    return one.site < other.site if one.site != other.site else one.index < other.index


cdef bint item_is_wider(const PackItemPointer& one, const PackItemPointer& other) noexcept:
    if one.charge.shares.size() != other.charge.shares.size():
        return one.charge.shares.size() > other.charge.shares.size()
    return one.index < other.index


cdef int deal_devices(Packing* packing) except -1:
    cdef vector[PackItemPointer] items, on_site
    cdef size_t i
    for i in range(packing.items.size()):
        if packing.items[i].kind.demand.gpu:
            items.push_back(&packing.items[i])
    sort(items.begin(), items.end(), item_is_served_first)
    for i in range(items.size()):
        on_site.push_back(items[i])
        if i + 1 == items.size() or items[i + 1].site != items[i].site:
            deal_site(&items[i].site.balance.slices, &on_site)
            on_site.clear()
    return 0


cdef int deal_site(const vector[DeviceSlice]* slices, vector[PackItemPointer]* items) except -1:
    cdef const Card* card = slices[0][0].card
    cdef bint has_wide_bundle = False
    cdef PackItem* item
    for item in items[0]:
        if card.is_among_mixed and item.kind.demand.is_picky:
            return 0  # Another device might not do for it.
        has_wide_bundle |= item.kind.demand.gpu > WHOLE_UNITS
    if card.is_among_uneven:
        gather_devices(slices, items[0])
    return 0 if card.is_among_uneven and has_wide_bundle else deal_in_order(items)


cdef int deal_in_order(vector[PackItemPointer]* items) except -1:
    """Whole devices go to the bundles in the order of their indices, not that of the search."""
    cdef vector[int] positions
    cdef PackItem* item
    cdef size_t i, dealt = 0
    for item in items[0]:
        for i in range(0 if wants_one_share(item.kind.demand) else item.charge.shares.size()):
            positions.push_back(item.charge.shares[i].position)
    sort(positions.begin(), positions.end())
    for item in items[0]:
        for i in range(0 if wants_one_share(item.kind.demand) else item.charge.shares.size()):
            item.charge.shares[i].position = positions[dealt]
            dealt += 1
    return 0


cdef int gather_devices(const vector[DeviceSlice]* slices, vector[PackItemPointer] items) except -1:
    """Trade the untouched devices that the bundles got for as many close ones. The widest choose first."""
    cdef ordered_map[int, int] traded  # By position: the new one, or -1 until it is chosen.
    cdef vector[DeviceSlice] left = slices[0]
    cdef vector[DeviceShare] picked
    cdef DeviceShare share
    cdef Demand wanted
    cdef PackItem* item
    cdef size_t i
    for item in items:
        for share in item.charge.shares:
            if slices[0][share.position].free == WHOLE_UNITS:
                traded[share.position] = -1
    wanted = whole_devices(traded.size())
    pick_shares(slices, &wanted, &picked)
    for i in range(left.size()):
        left[i].free = 0
    for share in picked:
        left[share.position].free = WHOLE_UNITS
    sort(items.begin(), items.end(), item_is_wider)
    for item in items:
        if not traded.count(item.charge.shares[0].position):
            continue
        if traded[item.charge.shares[0].position] < 0:
            wanted = whole_devices(item.charge.shares.size())
            pick_shares(&left, &wanted, &picked)
            for i in range(picked.size()):
                traded[item.charge.shares[i].position] = picked[i].position
                left[picked[i].position].free = 0
        for i in range(item.charge.shares.size()):
            item.charge.shares[i].position = traded[item.charge.shares[i].position]
    return 0
