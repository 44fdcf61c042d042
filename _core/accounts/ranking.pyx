# Finds the first accounts, in an order, that a request fits.
#
# Each order is a treap. Maxima per subtree would prune badly, because the account with spare CPUs is
# seldom the one with spare GPUs. Instead a subtree remembers which recent queries fit none of its
# accounts, so a full account is looked at once for each query, and again only after it gains.

cdef enum:
    CPUS_WORTH_A_GPU = 16  # How best fit weighs the two.
    LOAD_STEPS = 1_000_000

cdef struct FitQuery:
    const Demand* demand
    const vector[int64_t]* allowed  # NULL: any node.
    int64_t allowed_serial
    int64_t node  # Only accounts on this node, unless it is -1.
    int64_t kind  # Only unpinned bundles of this kind, unless it is -1.

cdef struct RankWalk:
    const FitQuery* query
    RankOrder order
    int word
    uint64_t bit
    size_t wanted
    vector[Account*]* found


cdef inline FitQuery fit_query(const Demand* demand, NodeSet nodes) noexcept:
    return FitQuery(demand, allowed_nodes(nodes), 0 if nodes is None else nodes.serial, -1, -1)


cdef inline bint query_admits(const FitQuery* query, const Account* account) noexcept:
    """Whether the account would do, given room."""
    return (
        is_open(account)
        and (query.node < 0 or query.node == account.host.member)
        and (query.kind < 0 or (query.kind == account.kind and not account.is_pinned))
        and allows_node(query.allowed, account.host.member)
    )


cdef inline bint query_fits(const FitQuery* query, const Account* account) noexcept:
    return balance_fits(&account.balance, query.demand) and query_admits(query, account)


@cython.cdivision(True)
cdef int64_t load_rank(int64_t cpu_free, int64_t cpu_total, bint has_gpus) noexcept:
    cdef int64_t load = LOAD_STEPS
    if cpu_free > 0:
        load -= cpu_free * LOAD_STEPS // cpu_total
    return has_gpus * (LOAD_STEPS + 1) + load


cdef RankKey rank_key(const Account* account, RankOrder order) noexcept:
    cdef const Balance* balance = &account.balance
    cdef int64_t squares = 0
    cdef size_t i
    if order == BY_LOAD:
        return RankKey(
            load_rank(balance.cpu_free, balance.cpu_total, balance.gpu_total > 0),
            account.grants + account.bundles,
            account.member,
        )
    if not is_cluster(account.pool):
        return RankKey(balance.gpu_free + (balance.gpu_total > 0), balance.cpu_free, account.member)
    for i in range(balance.slices.size()):  # Tells apart nodes whose free GPUs are split differently.
        squares += balance.slices[i].free * (balance.slices[i].free + balance.slices[i].card.trait)
    return RankKey(balance.gpu_free * CPUS_WORTH_A_GPU + cpu_available(balance), squares, account.member)


cdef inline bint ranks_before(const RankKey& one, const RankKey& other) noexcept:
    if one.major != other.major:
        return one.major < other.major
    if one.minor != other.minor:
        return one.minor < other.minor
    return one.member < other.member


cdef inline void keep_shared_misfits(Misfits* misfits, const Misfits* newcomers) noexcept:
    """For a subtree that gains accounts. What is known of one that only loses some stays true."""
    cdef int word
    for word in range(MISFIT_WORDS):
        misfits.words[word] &= newcomers.words[word]


cdef Account* treap_join(Account* low, Account* high, RankOrder order) noexcept:
    if low == NULL or high == NULL:
        return high if low == NULL else low
    cdef RankLink* below = &low.links[<int>order]
    cdef RankLink* above = &high.links[<int>order]
    if low.priority > high.priority:
        keep_shared_misfits(&below.misfits, &above.misfits)
        below.right = treap_join(below.right, high, order)
        return low
    keep_shared_misfits(&above.misfits, &below.misfits)
    above.left = treap_join(low, above.left, order)
    return high


cdef void treap_split(Account* root, RankKey* key, RankOrder order, Account** low, Account** high) noexcept:
    if root == NULL:
        low[0] = high[0] = NULL
        return
    cdef RankLink* link = &root.links[<int>order]
    if ranks_before(link.key, key[0]):
        low[0] = root
        treap_split(link.right, key, order, &link.right, high)
    else:
        high[0] = root
        treap_split(link.left, key, order, low, &link.left)


cdef void treap_insert(Account** root, Account* account, RankOrder order) noexcept:
    cdef RankLink* added = &account.links[<int>order]
    cdef RankLink* link
    while root[0] != NULL and root[0].priority > account.priority:
        link = &root[0].links[<int>order]
        keep_shared_misfits(&link.misfits, &account.misfits)
        root = &link.left if ranks_before(added.key, link.key) else &link.right
    added.misfits = account.misfits
    if root[0] != NULL:
        keep_shared_misfits(&added.misfits, &root[0].links[<int>order].misfits)
    treap_split(root[0], &added.key, order, &added.left, &added.right)
    root[0] = account


cdef void treap_remove(Account** root, Account* account, RankOrder order) noexcept:
    cdef RankLink* removed = &account.links[<int>order]
    cdef RankLink* link
    while root[0] != account:
        link = &root[0].links[<int>order]
        root = &link.left if ranks_before(removed.key, link.key) else &link.right
    root[0] = treap_join(removed.left, removed.right, order)


cdef void refresh_ranking(Pool* pool, RankOrder order) noexcept:
    cdef Account** root = &pool.roots[<int>order]
    cdef Account* account
    for account in pool.stale[<int>order]:  # All leave first: after a swap, one's new key is another's old.
        if account.links[<int>order].is_linked:
            treap_remove(root, account, order)
    for account in pool.stale[<int>order]:
        account.links[<int>order].key = rank_key(account, order)
        account.links[<int>order].is_linked = True
        account.links[<int>order].is_stale = False
        treap_insert(root, account, order)
    pool.stale[<int>order].clear()


cdef void unrank_account(Account* account) noexcept:
    cdef Pool* pool = account.pool
    cdef int order
    for order in range(<int>RANK_ORDERS):
        refresh_ranking(pool, <RankOrder>order)
        treap_remove(&pool.roots[order], account, <RankOrder>order)


cdef void forget_misfits(Pool* pool) noexcept:
    cdef Account* account
    cdef int order
    pool.misfit_bits.clear()
    for account in pool.members:
        clear_misfits(&account.misfits)
        for order in range(<int>RANK_ORDERS):
            clear_misfits(&account.links[order].misfits)


cdef int misfit_bit(Pool* pool, const FitQuery* query) except -1:
    cdef pair[int64_pair, int64_pair] key
    cdef int bit
    key.first = int64_pair(query.demand.serial, query.allowed_serial)
    key.second = int64_pair(query.node, query.kind)
    if not pool.misfit_bits.count(key):
        if pool.misfit_bits.size() == MISFIT_BITS:
            forget_misfits(pool)
        bit = pool.misfit_bits.size()
        pool.misfit_bits[key] = bit
    return pool.misfit_bits[key]


cdef inline bint ties_with_last_found(const Account* account, const RankWalk* walk) noexcept:
    if walk.found.empty():
        return False
    cdef const RankKey* key = &account.links[<int>walk.order].key
    cdef const RankKey* last = &walk.found.back().links[<int>walk.order].key
    return key.major == last.major and key.minor == last.minor


cdef int walk_ranking(Account* root, RankWalk* walk) except -1:
    """Collect fitting accounts in order. Return 1 if the subtree is known to have none."""
    if root == NULL:
        return 1
    cdef RankLink* link = &root.links[<int>walk.order]
    cdef int barren = 0
    if link.misfits.words[walk.word] & walk.bit:
        return 1
    if not ties_with_last_found(root, walk):  # Otherwise all that is left on its left ties too.
        barren = walk_ranking(link.left, walk)
        if walk.found.size() == walk.wanted:
            return 0
        if root.misfits.words[walk.word] & walk.bit or not query_fits(walk.query, root):
            root.misfits.words[walk.word] |= walk.bit
        else:
            barren = 0
            if not ties_with_last_found(root, walk):
                walk.found.push_back(root)
            if walk.found.size() == walk.wanted:
                return 0
    barren &= walk_ranking(link.right, walk)
    if barren:
        link.misfits.words[walk.word] |= walk.bit
    return barren


cdef int first_fits(
    Pool* pool, const FitQuery* query, RankOrder order, size_t wanted, vector[Account*]* found
) except -1:
    """Collect the first `wanted` accounts that fit. Of several that rank alike, only the first counts."""
    cdef int bit = misfit_bit(pool, query)
    cdef RankWalk walk = RankWalk(query, order, bit >> 6, <uint64_t>1 << (bit & 63), wanted, found)
    refresh_ranking(pool, order)
    walk_ranking(pool.roots[<int>order], &walk)
    return 0
