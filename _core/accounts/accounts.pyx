# An account is a node or a bundle. A pool is a group of them, and the cluster is the pool of nodes.
# A bundle is a charge on an account of the pool around it, so groups nest with no further rule.

cdef enum RankOrder:
    BY_LOAD  # Accounts without GPUs first, then the least loaded.
    BY_ROOM  # The fullest first.
    RANK_ORDERS

cdef enum GroupStrategy:
    STRATEGY_PACK
    STRATEGY_SPREAD
    STRATEGY_STRICT_PACK
    STRATEGY_STRICT_SPREAD

cdef enum:
    MISFIT_WORDS = 4
    MISFIT_BITS = 64 * MISFIT_WORDS

ctypedef pair[int64_t, int64_t] int64_pair

cdef struct RankKey:
    int64_t major
    int64_t minor
    int64_t member

cdef struct Misfits:  # One bit for each recent query, set once it is known not to fit.
    uint64_t words[MISFIT_WORDS]

cdef struct RankLink:  # An account's place in the tree of one order.
    Account* left
    Account* right
    RankKey key
    Misfits misfits  # Those that the whole subtree shares.
    bint is_linked
    bint is_stale

cdef struct Tally:  # What a pool's accounts have of one resource, now or later.
    ordered_map[int64_t, int64_t] pieces  # For each amount, how many accounts can give just that at once.
    units_sum_t total

cdef struct TallyEntry:  # What one account adds to one tally.
    Tally* tally
    int64_t piece
    units_sum_t total

cdef struct Account:
    Balance balance
    Misfits misfits
    Account* host  # The node that it is on: itself for a node, NULL for a lost bundle.
    int64_t member  # A node's number, or a bundle's index as it is now.
    int64_t slot  # Its key in its pool, which it keeps for life.
    int64_t kind  # Bundles of one group with the same kind are identical.
    bint is_pinned
    bint is_retired  # A bundle that has given up its index, and only waits for its grants to end.
    bint is_cordoned  # A node that is leaving.
    int closures  # A node takes no work while it has any reason not to.
    vector[Card] cards  # A node's. The slices of its bundles point here too.
    const Demand* reserved  # What a bundle asks for. Nothing, once it has been removed from its group.
    RankLink links[<int>RANK_ORDERS]
    uint64_t priority  # Keeps the trees balanced.
    Pool* pool
    int64_t grants
    int64_t bundles  # Of other groups, carved from this account.
    Account* parent  # The account that a bundle is carved from,
    Charge carved  # and what it takes there.
    int64_t expected_grants  # Those that are expected to end. If there are any,
    Balance expected  # its free amounts are what they will give back.
    vector[TallyEntry] tally_entries
    bint tally_is_stale

cdef struct Pool:
    int64_t number
    GroupStrategy strategy
    Pool* outer  # NULL for the cluster.
    int64_t inner_groups
    unordered_map[int64_t, Account] accounts  # Owns them, at fixed addresses, by slot.
    int64_t next_slot
    vector[Account*] members  # Nodes ascending, or bundles by index.
    Account* roots[<int>RANK_ORDERS]
    vector[Account*] stale[<int>RANK_ORDERS]  # Changed since their tree was last searched.
    ordered_map[pair[int64_pair, int64_pair], int] misfit_bits
    unordered_map[int, vector[int64_t]] holders  # For the cluster: the nodes that have each resource.
    bint has_layout  # For the cluster: whether any node has NVLink, or GPUs on several NUMA nodes.
    ordered_set[int64_t] changed_groups  # For the cluster: see `note_layout`.
    bint is_tallied  # Tallies are kept from the first question about them.
    ordered_map[int64_pair, Tally] tallies  # By resource, and whether it is of later.
    vector[Account*] untallied


cdef inline bint is_cluster(const Pool* pool) noexcept:
    return pool.outer == NULL


cdef inline bint is_open(const Account* account) noexcept:
    """Whether it takes work."""
    return account.host != NULL and account.host.closures == 0 and not account.is_retired


cdef inline bint is_staying(const Account* account) noexcept:
    """Whether it takes work, or will again where it is."""
    return account.host != NULL and not account.host.is_cordoned


cdef inline bint is_lost(const Account* bundle) noexcept:
    return bundle.host == NULL and not demands_nothing(bundle.reserved)


cdef inline bint is_short(const Account* account) noexcept:
    """Whether it is a bundle that is in its place, but lacks a device that failed."""
    if account.host == NULL or account.reserved == NULL:
        return False
    return account.balance.gpu_total < account.reserved.gpu


cdef inline Account* find_node(Pool* cluster, int64_t node) noexcept:
    return &cluster.accounts[node] if cluster.accounts.count(node) else NULL


cdef Pool* outermost(Pool* pool) noexcept:
    while not is_cluster(pool):
        pool = pool.outer
    return pool


cdef int note_layout(Pool* group) except -1:
    """Its bundles have changed places, devices, indices or pins, which a journal would want to know."""
    outermost(group).changed_groups.insert(group.number)
    return 0


cdef inline int note_change(Account* account) except -1:
    """Its place in each order and in the tallies is worked out again when it is next needed."""
    cdef int order
    if account.pool.is_tallied and not account.tally_is_stale:
        account.pool.untallied.push_back(account)
        account.tally_is_stale = True
    for order in range(<int>RANK_ORDERS):
        if not account.links[order].is_stale:
            account.pool.stale[order].push_back(account)
            account.links[order].is_stale = True
    return 0


cdef inline void clear_misfits(Misfits* misfits) noexcept:
    cdef int word
    for word in range(MISFIT_WORDS):
        misfits.words[word] = 0


cdef inline int note_gain(Account* account) except -1:
    """It has more to give than before, so what did not fit may now."""
    clear_misfits(&account.misfits)
    return note_change(account)


cdef Account* new_account(Pool* pool, int64_t slot, int64_t member) except NULL:
    cdef Account* account = &pool.accounts[slot]
    account.pool, account.slot, account.member, account.priority = pool, slot, member, scrambled(slot)
    pool.next_slot = max(pool.next_slot, slot + 1)
    note_change(account)
    return account


cdef int pin_bundle(Account* bundle) except -1:
    if not bundle.is_pinned:
        bundle.is_pinned = True
        note_layout(bundle.pool)
    return 0


cdef int swap_indices(Account* one, Account* other) except -1:
    """Grants and inner bundles point at accounts, never at indices, so they follow."""
    one.member, other.member = other.member, one.member
    one.pool.members[one.member] = one
    one.pool.members[other.member] = other
    note_change(one)
    return note_change(other)
