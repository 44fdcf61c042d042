# What a pool has of each resource: now, and later, once the grants that are expected to end have ended.
# With these two bounds the scheduler passes over the waiting requests that cannot fit.

cdef enum:  # Beside the numbers of the named resources.
    GPU_MEMORY_RESOURCE = -3
    CPU_RESOURCE = -2
    GPU_RESOURCE = -1


cdef int expect_charge(Account* account, const Charge* charge, int sign) except -1:
    """Add a charge to those that are expected back, or with a sign of -1 take it from them."""
    cdef Balance* expected = &account.expected
    if account.expected_grants == 0:
        expected[0] = account.balance
        drain_balance(expected)
    account.expected_grants += sign
    shift_balance(expected, charge, sign)
    return note_change(account)


cdef const Balance* later_balance(const Account* account, Balance* scratch) except NULL:
    """The account's own balance if it expects nothing back, and otherwise `scratch`, filled in."""
    cdef size_t i
    if account.expected_grants == 0:
        return &account.balance
    scratch[0] = account.balance
    scratch.cpu_free += account.expected.cpu_free
    scratch.gpu_free += account.expected.gpu_free
    for i in range(scratch.slices.size()):
        scratch.slices[i].free += account.expected.slices[i].free
    for i in range(scratch.stocks.size()):
        scratch.stocks[i].free += account.expected.stocks[i].free
    return scratch


cdef int64_t largest_gpu_request(const Balance* balance) noexcept:
    cdef int64_t whole = 0, fraction = 0
    cdef size_t i
    for i in range(balance.slices.size()):
        if balance.slices[i].free == WHOLE_UNITS:
            whole += WHOLE_UNITS
        fraction = max(fraction, <int64_t>balance.slices[i].free)
    return max(whole, fraction)


cdef int enter_tally(Account* account, int resource, bint later, int64_t piece, units_sum_t total) except -1:
    if total == 0:
        return 0
    cdef Tally* tally = &account.pool.tallies[int64_pair(resource, later)]
    tally.pieces[-piece] += 1  # Negated, so that the largest comes first.
    tally.total += total
    account.tally_entries.push_back(TallyEntry(tally, piece, total))
    return 0


cdef int tally_balance(Account* account, const Balance* balance, bint later) except -1:
    cdef const ResourceStock* stock
    cdef int64_t memory, most_memory = 0
    cdef units_sum_t all_memory = 0
    cdef size_t i
    for i in range(balance.slices.size()):
        memory = balance.slices[i].free * balance.slices[i].card.memory
        most_memory, all_memory = max(most_memory, memory), all_memory + memory
    enter_tally(account, GPU_MEMORY_RESOURCE, later, most_memory, all_memory)
    enter_tally(account, CPU_RESOURCE, later, cpu_available(balance), cpu_available(balance))
    enter_tally(account, GPU_RESOURCE, later, largest_gpu_request(balance), balance.gpu_free)
    for i in range(balance.stocks.size()):
        stock = &balance.stocks[i]
        enter_tally(account, stock.resource, later, stock.free, stock.free)
    return 0


cdef void untally_account(Account* account) noexcept:
    cdef TallyEntry entry
    for entry in account.tally_entries:
        entry.tally.total -= entry.total
        entry.tally.pieces[-entry.piece] -= 1
        if entry.tally.pieces[-entry.piece] == 0:
            entry.tally.pieces.erase(-entry.piece)
    account.tally_entries.clear()


cdef int refresh_tallies(Pool* pool) except -1:
    cdef Balance scratch
    cdef Account* account
    for account in pool.untallied:
        untally_account(account)
        if is_open(account):
            tally_balance(account, &account.balance, False)
            tally_balance(account, later_balance(account, &scratch), True)
        account.tally_is_stale = False
    pool.untallied.clear()
    return 0


cdef tuple pool_supply(Pool* pool, int resource, bint later):
    cdef pair[int64_t, int64_t] largest
    if not pool.is_tallied:
        pool.is_tallied, pool.untallied = True, pool.members
    refresh_tallies(pool)
    cdef Tally* tally = &pool.tallies[int64_pair(resource, later)]
    for largest in tally.pieces:
        return -largest.first, tally.total
    return 0, 0


cdef dict UNNAMED_RESOURCES = {"CPU": CPU_RESOURCE, "GPU": GPU_RESOURCE, GPU_MEMORY: GPU_MEMORY_RESOURCE}
