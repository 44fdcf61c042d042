# What happens to a bundle after it is placed: a device of it fails, or it has to leave its place.


cdef int void_device(Account* account, int device) except -1:
    """Return whether the account had a part of it. Charges on it stay, and give nothing back."""
    cdef int position = position_of(&account.balance, device)
    if position < 0:
        return False
    void_slice(&account.balance, position)
    if account.expected_grants:
        void_slice(&account.expected, position)
    note_change(account)
    return True


cdef bint replace_devices(Account* bundle) except -1:
    """Give a bundle that is short others of its parent's devices, if there are enough. Its work stays."""
    cdef Account* parent = bundle.parent
    cdef Demand missing = bundle.reserved[0]
    cdef DeviceShare share
    cdef Charge charge
    missing.gpu -= bundle.balance.gpu_total
    if not (is_open(parent) and slices_fit(&parent.balance.slices, &missing)):
        return False
    charge.cpu, charge.cpu_is_lent = 0, False
    pick_shares(&parent.balance.slices, &missing, &charge.shares)
    debit_balance(&parent.balance, &charge)
    for share in charge.shares:
        bundle.carved.shares.push_back(share)
        add_slice(&bundle.balance, &parent.balance.slices[share.position], share.units)
        if bundle.expected_grants:
            bundle.expected.slices.push_back(bundle.balance.slices.back())
            bundle.expected.slices.back().free = 0
    note_change(parent)
    note_gain(bundle)
    note_layout(bundle.pool)
    return True


cdef int retire_bundle(Account* bundle) except -1:
    """A lost bundle takes over its index. It keeps what it was carved from until its last grant is gone."""
    cdef Pool* group = bundle.pool
    cdef int order
    refresh_tallies(group)
    untally_account(bundle)
    unrank_account(bundle)
    bundle.is_retired = bundle.tally_is_stale = True  # Stale for good, so it is never listed again.
    for order in range(<int>RANK_ORDERS):
        bundle.links[order].is_stale = True
    cdef Account* successor = new_account(group, group.next_slot, bundle.member)
    group.members[bundle.member] = successor
    successor.kind, successor.is_pinned = bundle.kind, bundle.is_pinned
    successor.reserved = bundle.reserved
    bundle.reserved = NULL
    return lose_bundle(successor)
