# Chooses the node or the bundle for one request.

cdef enum:
    SHORTLIST_LENGTH = 16  # Up to this many accounts are quicker to look at than to rank.
    NODES_WEIGHED = 256  # Of the nodes that fit, and differ, the fullest this many are compared.

cdef tuple PLACEMENT_POLICIES = ("least_stranding", "best_fit")


cdef const vector[int64_t]* shortlisted_nodes(Pool* cluster, const FitQuery* query) noexcept:
    """The few nodes that a NodeSet or a rare resource, such as node:<ip>, leaves; or NULL."""
    cdef const vector[int64_t]* shortest = query.allowed
    cdef const vector[int64_t]* holders
    cdef size_t i
    for i in range(query.demand.others.size()):
        holders = &cluster.holders[query.demand.others[i].resource]
        if shortest == NULL or holders.size() < shortest.size():
            shortest = holders
    return shortest if shortest != NULL and shortest.size() <= SHORTLIST_LENGTH else NULL


cdef int list_candidates(
    Pool* pool, const FitQuery* query, RankOrder order, size_t wanted, vector[Account*]* found
) except -1:
    """List accounts that fit, the first `wanted` of the order among them."""
    cdef const vector[int64_t]* shortlist = NULL
    cdef Account* account
    cdef size_t i
    found.clear()
    if pool.members.size() <= SHORTLIST_LENGTH:
        for account in pool.members:
            if query_fits(query, account):
                found.push_back(account)
        return 0
    if is_cluster(pool):
        shortlist = shortlisted_nodes(pool, query)
    if shortlist == NULL:
        return first_fits(pool, query, order, wanted, found)
    for i in range(shortlist.size()):
        account = find_node(pool, shortlist[0][i])
        if account != NULL and query_fits(query, account):
            found.push_back(account)
    return 0


cdef Account* first_in_order(const vector[Account*]* accounts, RankOrder order) noexcept:
    if accounts.size() <= 1:
        return <Account*>NULL if accounts.empty() else accounts[0][0]
    cdef Account* best = accounts[0][0]
    cdef RankKey key, best_key = rank_key(best, order)
    cdef size_t i
    for i in range(1, accounts.size()):
        key = rank_key(accounts[0][i], order)
        if ranks_before(key, best_key):
            best, best_key = accounts[0][i], key
    return best


cdef inline bint tells_devices_apart(const Pool* cluster, const Demand* demand) noexcept:
    return demand.gpu_memory or (demand.gpu > WHOLE_UNITS and cluster.has_layout)


cdef int64_t device_cost(const vector[DeviceSlice]* slices, const Demand* demand) noexcept:
    """Bytes go to the smallest card, in whole GiB, which keeps large ones for large requests."""
    if demand.gpu_memory:
        return slices[0][one_share(slices, demand).position].card.memory >> 30
    return least_distance(slices, demand)


@cython.final
@cython.auto_pickle(False)
cdef class _Placer:
    """Finds where a request goes. It changes no balance."""

    cdef vector[Account*] candidates  # Kept between searches, so that a grant allocates nothing.
    cdef RequestMix mix  # Stays empty under best fit.
    cdef bint is_best_fit

    def __cinit__(self, policy):
        if policy not in PLACEMENT_POLICIES:
            raise ValueError(f"The policy is {policy!r}, but it must be {' or '.join(PLACEMENT_POLICIES)}.")
        self.is_best_fit = policy == "best_fit"

    cdef inline int learn(self, const Pool* pool, const Charge* charge) except -1:
        """Note a request that was placed. One that waits is tried many times, and would count for each."""
        if not charge.shares.empty() and is_cluster(pool) and not self.is_best_fit:
            learn_request(&self.mix, charge)
        return 0

    cdef Account* place(self, Pool* pool, Account* named, const FitQuery* query, int64_t prefer) except? NULL:
        """The account to charge, for the bundle `named` or, if that is NULL, for any of the pool."""
        cdef Account* account
        if named != NULL:
            return self.at_index(named, query)
        if pool.members.size() == 1:
            return pool.members[0] if query_fits(query, pool.members[0]) else NULL
        if prefer >= 0 and query.demand.gpu == 0:
            account = self.on_node(pool, query, prefer)
            if account != NULL:
                return account
        return self.best_node(pool, query) if is_cluster(pool) else self.best_bundle(pool, query)

    cdef Account* at_index(self, Account* named, const FitQuery* query) except? NULL:
        """The bundle itself, or an identical one that could take over its index."""
        if query_fits(query, named):
            return named
        if not may_swap(named):
            return NULL
        cdef FitQuery among_kind = query[0]
        among_kind.kind = named.kind
        return self.first(named.pool, &among_kind, BY_ROOM)

    cdef Account* on_node(self, Pool* pool, const FitQuery* query, int64_t node) except? NULL:
        cdef FitQuery there = query[0]
        cdef Account* account
        if is_cluster(pool):
            account = find_node(pool, node)
            return account if account != NULL and query_fits(query, account) else NULL
        there.node = node
        return self.best_bundle(pool, &there)

    cdef Account* best_bundle(self, Pool* group, const FitQuery* query) except? NULL:
        """Bundles fill one by one, which keeps the others whole for requests that name an index."""
        return self.first(group, query, BY_LOAD if demands_nothing(query.demand) else BY_ROOM)

    cdef Account* best_node(self, Pool* cluster, const FitQuery* query) except? NULL:
        cdef const Demand* demand = query.demand
        cdef Account* idlest
        if self.mix.seen and self.mix.seen >= self.mix.tabulate_at:
            tabulate_mix(&self.mix)
        if demand.gpu == 0:
            idlest = self.first(cluster, query, BY_LOAD)
            if idlest == NULL or not self.may_strand(&idlest.balance, demand):
                return idlest
        if not self.mix.seen:
            return self.fullest_node(cluster, query)
        return self.weigh_nodes(cluster, query, True)

    cdef Account* fullest_node(self, Pool* cluster, const FitQuery* query) except? NULL:
        if tells_devices_apart(cluster, query.demand):
            return self.weigh_nodes(cluster, query, False)
        return self.first(cluster, query, BY_ROOM)

    cdef bint may_strand(self, const Balance* balance, const Demand* demand) noexcept:
        """Whether work without GPUs would take CPUs that this node's GPUs may need."""
        if demand.cpu == 0 or balance.gpu_total == 0:
            return False
        return self.is_best_fit or (self.mix.seen and usable_gpu_lost(&self.mix, balance, demand) > 0)

    cdef Account* weigh_nodes(self, Pool* cluster, const FitQuery* query, bint by_stranding) except? NULL:
        """The node whose devices suit the request best, then where it strands least, then the fullest."""
        cdef bint by_devices = tells_devices_apart(cluster, query.demand)
        cdef Account* node
        cdef Account* best = NULL
        cdef int64_pair cost, least
        list_candidates(cluster, query, BY_ROOM, NODES_WEIGHED, &self.candidates)
        for node in self.candidates:
            cost.first = device_cost(&node.balance.slices, query.demand) if by_devices else 0
            cost.second = usable_gpu_lost(&self.mix, &node.balance, query.demand) if by_stranding else 0
            if best == NULL or cost < least:
                best, least = node, cost
            elif cost == least and ranks_before(rank_key(node, BY_ROOM), rank_key(best, BY_ROOM)):
                best = node
        return best

    cdef Account* first(self, Pool* pool, const FitQuery* query, RankOrder order) except? NULL:
        list_candidates(pool, query, order, 1, &self.candidates)
        return first_in_order(&self.candidates, order)


cdef inline bint may_swap(const Account* account) noexcept:
    return not account.is_pinned and account.host != NULL


cdef bint could_serve(const Account* account, const Account* named) noexcept:
    """Whether a request for the bundle `named`, or for any if that is NULL, may end up in `account`."""
    if named == NULL or named == account:
        return True
    return may_swap(named) and may_swap(account) and named.kind == account.kind


cdef bint could_place_later(Pool* pool, const Account* named, const FitQuery* query) except -1:
    cdef Balance scratch
    cdef Account* account
    for account in pool.members:
        if could_serve(account, named) and query_admits(query, account):
            if balance_fits(later_balance(account, &scratch), query.demand):
                return True
    return False


cdef bint could_ever_hold(const Account* account, const FitQuery* query) noexcept:
    cdef const Demand* reserved = account.reserved
    if not could_fit_but_for_gpus(&account.balance, query.demand):
        return False
    if is_staying(account) and not is_short(account):
        is_allowed = allows_node(query.allowed, account.host.member)
        return is_allowed and gpus_could_fit(&account.balance, query.demand)
    if is_cluster(account.pool) or demands_nothing(reserved):
        return False
    # The bundle will be placed again, on a node and on cards that are not known yet.
    return query.demand.gpu <= (<int64_t>WHOLE_UNITS if reserved.gpu_memory else reserved.gpu)


cdef bint could_ever_place(Pool* pool, const Account* named, const FitQuery* query) noexcept:
    cdef Account* account
    if named != NULL and could_ever_hold(named, query):
        return True
    for account in pool.members:
        if could_serve(account, named) and could_ever_hold(account, query):
            return True
    return False
