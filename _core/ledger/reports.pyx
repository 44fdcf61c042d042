# Balances and grants as Python values.


cdef dict report_balance(const Balance* balance, list names, bint only_free):
    cdef const ResourceStock* stock
    cdef size_t i
    amounts = {}
    if balance.cpu_total:
        amounts["CPU"] = cpu_available(balance) if only_free else balance.cpu_total
    if balance.gpu_total:
        amounts["GPU"] = balance.gpu_free if only_free else balance.gpu_total
    for i in range(balance.stocks.size()):
        stock = &balance.stocks[i]
        amounts[names[stock.resource]] = stock.free if only_free else stock.total
    return amounts


cdef list report_slices(const Account* account):
    """A node's devices are known by position, so a failed one is listed there, as owning nothing."""
    cdef const vector[DeviceSlice]* slices = &account.balance.slices
    cdef size_t i
    listed = [
        (slices[0][i].device, slices[0][i].owned, slices[0][i].free)
        for i in range(slices.size())
        if slices[0][i].owned or is_cluster(account.pool)
    ]
    listed.sort()
    return listed


cdef dict report_charge(const Charge* charge, list names):
    cdef int64_t gpu = 0
    cdef size_t i
    for i in range(charge.shares.size()):
        gpu += charge.shares[i].units
    amounts = [("CPU", charge.cpu), ("GPU", gpu)]
    for i in range(charge.others.size()):
        amounts.append((names[charge.others[i].resource], charge.others[i].units))
    return {name: units for name, units in amounts if units}


cdef list report_shares(GrantRecord* grant):
    cdef DeviceShare share
    listed = [
        (grant.account.balance.slices[share.position].device, share.units)
        for share in grant.charge.shares
        if share.units
    ]
    listed.sort()
    return listed
