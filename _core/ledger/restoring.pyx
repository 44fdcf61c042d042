# Where bundles and grants are, as plain values, and charging exactly those places again in a new ledger.


cdef tuple report_place(Account* bundle):
    if bundle.host == NULL:
        return -1, (bundle.slot, -1, bundle.is_pinned, ())
    parent = -1 if is_cluster(bundle.parent.pool) else bundle.parent.slot
    shares = tuple([(device, owned) for device, owned, _ in report_slices(bundle)])
    return bundle.host.member, (bundle.slot, parent, bundle.is_pinned, shares)


cdef Account* find_place(Pool* pool, int64_t node, int64_t slot) noexcept:
    """The node itself, or in a group the bundle with this slot if it is still on that node; or NULL."""
    cdef int64_t key = node if is_cluster(pool) else slot
    if not pool.accounts.count(key):
        return NULL
    cdef Account* account = &pool.accounts[key]
    if account.host == NULL or account.host.member != node or account.is_retired:
        return NULL
    return account


cdef bint draft_exact_charge(const Account* account, const Demand* demand, shares, Charge* charge) except -1:
    """Return whether it is all free. CPUs need not be: their holder may have lent them."""
    cdef int position
    charge.cpu, charge.cpu_is_lent, charge.others = demand.cpu, False, demand.others
    charge.shares.clear()
    if account == NULL or len(dict(shares)) != len(shares):
        return False
    for device, units in shares:
        position = position_of(&account.balance, device)
        if position < 0 or not 0 < units <= WHOLE:
            return False
        charge.shares.push_back(DeviceShare(position, units))
    return fits_but_for_cpus(&account.balance, charge)


cdef bint restore_bundle(Account* bundle, int64_t node, tuple place) except -1:
    cdef Charge charge
    _, parent_slot, bundle.is_pinned, shares = place
    if node < 0:
        return True
    cdef Account* parent = find_place(bundle.pool.outer, node, parent_slot)
    if not draft_exact_charge(parent, bundle.reserved, shares, &charge):
        return False
    carve_bundle(bundle, parent, &charge)
    return True
