# Turns a group's bundles into a search, and the search's answer into accounts.

MAX_BUNDLES = 100_000

cdef enum:
    SMALL_GROUP = 64  # Beside the work for more bundles than this, a look at every node is little.

cdef dict GROUP_STRATEGIES = {
    "PACK": STRATEGY_PACK,
    "SPREAD": STRATEGY_SPREAD,
    "STRICT_PACK": STRATEGY_STRICT_PACK,
    "STRICT_SPREAD": STRATEGY_STRICT_SPREAD,
}


cdef GroupStrategy strategy_named(name) except *:
    if name not in GROUP_STRATEGIES:
        raise ValueError(f"The strategy is {name!r}, but it must be one of {', '.join(GROUP_STRATEGIES)}.")
    return GROUP_STRATEGIES[name]


@cython.final
@cython.auto_pickle(False)
cdef class _GroupTerms:
    """What each bundle asks for, by index. A swap keeps this true, as only identical bundles swap."""

    cdef list shapes
    cdef list nodes
    cdef vector[int64_t] kinds

    def __cinit__(self, _Vocabulary vocabulary not None, shapes, nodes):
        cdef Shape shape
        cdef NodeSet allowed
        if not 1 <= len(shapes) <= MAX_BUNDLES:
            raise ValueError(
                f"A group has from 1 to {MAX_BUNDLES:,} bundles, but this one has {len(shapes):,}."
            )
        self.shapes = list(shapes)
        self.nodes = [None] * len(self.shapes) if nodes is None else list(nodes)
        if len(self.nodes) != len(self.shapes):
            raise ValueError(f"There are {len(shapes)} bundles but {len(self.nodes)} node sets. Match them.")
        kinds = {}
        for shape, allowed in zip(self.shapes, self.nodes):
            vocabulary.demand_of(shape)
            identity = shape.key, None if allowed is None else allowed.nodes
            self.kinds.push_back(kinds.setdefault(identity, len(kinds)))


cdef bint site_comes_first(const PackSite& one, const PackSite& other) noexcept:
    if one.node != other.node:
        return one.node < other.node
    return ranks_before(rank_key(one.account, BY_ROOM), rank_key(other.account, BY_ROOM))


cdef inline void weigh_part(BundleKind* kind, double part) noexcept:
    kind.weight = max(kind.weight, part)
    kind.bulk += part


cdef inline size_t nodes_open_to(const BundleKind& kind) noexcept:
    return <size_t>-1 if kind.allowed == NULL else kind.allowed.size()


cdef inline int pickiness(const BundleKind& kind) noexcept:
    return kind.demand.is_picky + (kind.demand.gpu_memory > 0)


cdef bint kind_is_harder(const BundleKind& one, const BundleKind& other) noexcept:
    if pickiness(one) != pickiness(other):  # Only one choice of whole devices is tried, so they go last.
        return pickiness(one) > pickiness(other)
    if nodes_open_to(one) != nodes_open_to(other):
        return nodes_open_to(one) < nodes_open_to(other)
    if one.weight != other.weight:
        return one.weight > other.weight
    if one.demand.gpu != other.demand.gpu:
        return one.demand.gpu > other.demand.gpu
    return one.indices[0] < other.indices[0]


cdef inline int first_device(const PackItem* item) noexcept:
    if item.charge.shares.empty():
        return -1
    return item.site.balance.slices[item.charge.shares[0].position].device


cdef bint item_is_numbered_first(const PackItemPointer& one, const PackItemPointer& other) noexcept:
    return ranks_before(
        RankKey(one.site.node, first_device(one), one.site.account.member),
        RankKey(other.site.node, first_device(other), other.site.account.member),
    )


@cython.final
@cython.auto_pickle(False)
cdef class _Reservation:
    """One attempt to place a group's bundles, or those that it has lost."""

    cdef GroupPlan plan
    cdef _GroupTerms terms  # Owns the demands that the plan points at.
    cdef bint is_for_ever  # Whether the question is if the group could ever fit.
    cdef size_t end  # Of the indices to place.

    def __cinit__(self, _GroupTerms terms not None):
        self.terms, self.end = terms, terms.kinds.size()

    cdef int offer(self, Account* account) except -1:
        if is_open(account) or (self.is_for_ever and is_staying(account)):
            self.plan.sites.push_back(PackSite(account, &account.balance, account.host.member))
        return 0

    cdef int offer_all(self, Pool* outer, const Account* only_node=NULL) except -1:
        cdef Account* account
        self.plan.has_layout = outer.has_layout
        for account in outer.members:
            if only_node == NULL or account.host == only_node:
                self.offer(account)
        if not is_cluster(outer):
            sort(self.plan.sites.begin(), self.plan.sites.end(), site_comes_first)
        return 0

    cdef int imagine(self, vector[GrantPointer]* ending) except -1:
        """Search on copies in which `ending`, or everything if that is NULL, has been given back."""
        cdef unordered_map[AccountPointer, vector[GrantPointer]] ending_in
        cdef GrantRecord* grant
        cdef PackSite* site
        cdef size_t i
        if ending != NULL:
            for grant in ending[0]:
                ending_in[grant.account].push_back(grant)
        self.plan.imagined.reserve(self.plan.sites.size())  # Sites point into it, so it must not move.
        for i in range(self.plan.sites.size()):
            site = &self.plan.sites[i]
            if ending != NULL and not ending_in.count(site.account):
                continue
            self.plan.imagined.push_back(site.balance[0])
            site.balance = &self.plan.imagined.back()
            if ending == NULL:
                refill_balance(site.balance)
            else:
                for grant in ending_in[site.account]:
                    credit_balance(site.balance, &grant.charge)
        return 0

    cdef int imagine_later(self) except -1:
        """Search on copies in which the grants that are expected to end have been given back."""
        cdef PackSite* site
        cdef size_t i
        self.plan.imagined.resize(self.plan.sites.size())
        for i in range(self.plan.sites.size()):
            site = &self.plan.sites[i]
            site.balance = <Balance*>later_balance(site.account, &self.plan.imagined[i])
        return 0

    cdef bint search(self, GroupStrategy strategy, Pool* repaired) except -1:
        """Find a place for each bundle, or for those that `repaired` lost. No balance ends changed."""
        cdef size_t i
        self.list_kinds(repaired)
        if self.plan.packing.kinds.empty():
            return True
        self.list_items()
        self.list_hosts(repaired)
        if not place_group(&self.plan, strategy):
            return False
        for i in range(self.plan.packing.items.size()):
            credit_balance(self.plan.packing.items[i].site.balance, &self.plan.packing.items[i].charge)
        return True

    cdef int list_kinds(self, Pool* repaired) except -1:
        cdef Packing* packing = &self.plan.packing
        cdef unordered_map[int64_t, size_t] positions
        cdef int64_t index, kind
        cdef const Demand* demand
        for index in range(<int64_t>self.end):
            demand = &(<Shape>self.terms.shapes[index]).demand
            if demands_nothing(demand) or (repaired != NULL and not is_lost(repaired.members[index])):
                continue
            kind = self.terms.kinds[index]
            if not positions.count(kind):
                positions[kind] = packing.kinds.size()
                packing.kinds.resize(packing.kinds.size() + 1)
                packing.kinds.back().demand = demand
                packing.kinds.back().allowed = allowed_nodes(<NodeSet>self.terms.nodes[index])
                packing.is_restricted |= packing.kinds.back().allowed != NULL
                packing.is_picky |= demand.is_picky
            packing.kinds[positions[kind]].indices.push_back(index)
        return add_up_needs(packing)

    cdef int list_items(self) except -1:
        cdef Packing* packing = &self.plan.packing
        cdef size_t k, i
        if packing.kinds.size() > 1:
            self.weigh_kinds()
            sort(packing.kinds.begin(), packing.kinds.end(), kind_is_harder)
        for k in range(packing.kinds.size()):
            for i in range(packing.kinds[k].indices.size()):
                packing.items.resize(packing.items.size() + 1)
                packing.items.back().kind = &packing.kinds[k]
        return 0

    cdef int weigh_kinds(self) except -1:
        cdef unordered_map[int, double] supply
        cdef double cpu = 1, gpu = 1, gpu_memory = 1
        cdef const Balance* balance
        cdef const NamedAmount* amount
        cdef BundleKind* kind
        cdef size_t i, j
        for i in range(self.plan.sites.size()):
            balance = self.plan.sites[i].balance
            cpu += cpu_available(balance)
            gpu += balance.gpu_free
            for j in range(balance.slices.size() if self.plan.packing.is_picky else 0):
                gpu_memory += balance.slices[j].free * balance.slices[j].card.memory
            for j in range(balance.stocks.size()):
                if self.plan.packing.needed.others.count(balance.stocks[j].resource):
                    supply[balance.stocks[j].resource] += balance.stocks[j].free
        for i in range(self.plan.packing.kinds.size()):
            kind = &self.plan.packing.kinds[i]
            weigh_part(kind, kind.demand.cpu / cpu)
            weigh_part(kind, kind.demand.gpu / gpu)
            weigh_part(kind, kind.demand.gpu_memory / gpu_memory)
            for j in range(kind.demand.others.size()):
                amount = &kind.demand.others[j]
                weigh_part(kind, amount.units / (1 + supply[amount.resource]))
        return 0

    cdef int list_hosts(self, Pool* repaired) except -1:
        cdef unordered_map[int64_t, int64_t] held
        cdef Account* account
        cdef PackSite* site
        cdef PackHost* host = NULL
        cdef size_t i
        if repaired != NULL:
            for account in repaired.members:
                if account.host != NULL:
                    held[account.host.member] += 1
        for i in range(self.plan.sites.size()):
            site = &self.plan.sites[i]
            if host == NULL or host.key.member != site.node:
                self.plan.hosts.push_back(PackHost(RankKey(0, 0, site.node), site, site, 0, 0, 0, 0, False))
                host = &self.plan.hosts.back()
                host.held = held[site.node] if held.count(site.node) else 0
            host.end = site + 1
            host.cpu_free += cpu_available(site.balance)
            host.cpu_total += site.balance.cpu_total
            host.gpu_free += site.balance.gpu_free
            host.has_gpus |= site.balance.gpu_total > 0
        return 0

    cdef int number_items(self) except -1:
        """Identical bundles are numbered node by node, ascending by device."""
        cdef Packing* packing = &self.plan.packing
        cdef vector[PackItemPointer] twins
        cdef size_t k, i, first = 0
        for k in range(packing.kinds.size()):
            twins.clear()
            for i in range(packing.kinds[k].indices.size()):
                twins.push_back(&packing.items[first + i])
            sort(twins.begin(), twins.end(), item_is_numbered_first)
            for i in range(twins.size()):
                twins[i].index = packing.kinds[k].indices[i]
            first += twins.size()
        return 0

    cdef list needed_of(self, vector[GrantPointer]* ending):
        """After a search as if these had ended: those without which its answer would not fit."""
        cdef unordered_map[AccountPointer, BalancePointer] used
        cdef PackItem* item
        cdef GrantRecord* grant
        cdef Balance* balance
        cdef Py_ssize_t i
        for i in range(<Py_ssize_t>self.plan.packing.items.size()):
            item = &self.plan.packing.items[i]
            if item.site.balance != &item.site.account.balance:
                used[item.site.account] = item.site.balance
                debit_balance(item.site.balance, &item.charge)
        needed = []
        for i in reversed(range(<Py_ssize_t>ending.size())):
            grant = ending[0][i]
            if not used.count(grant.account):
                continue
            balance = used[grant.account]
            has_cpus = grant.charge.cpu_is_lent or grant.charge.cpu <= cpu_available(balance)
            if has_cpus and fits_but_for_cpus(balance, &grant.charge):
                debit_balance(balance, &grant.charge)
            else:
                needed.append(grant.number)
        return list(dict.fromkeys(reversed(needed)))

    cdef int commit(self, Pool* group) except -1:
        cdef PackItem* item
        cdef size_t i
        self.number_items()
        if self.plan.packing.kinds.size() > 1 or outermost(group).has_layout:
            deal_devices(&self.plan.packing)
            self.number_items()  # Inside a group, two sites on one node may have traded ranks.
        for i in range(self.plan.packing.items.size()):
            item = &self.plan.packing.items[i]
            carve_bundle(group.members[item.index], item.site.account, &item.charge)
        return 0 if self.plan.packing.items.empty() else note_layout(group)


cdef int carve_bundle(Account* bundle, Account* parent, Charge* charge) except -1:
    cdef DeviceShare share
    stock_balance(&bundle.balance, charge.cpu, &charge.others)
    for share in charge.shares:
        add_slice(&bundle.balance, &parent.balance.slices[share.position], share.units)
    bundle.balance.waives_default_cpu = charge.cpu == 0
    bundle.carved = charge[0]
    bundle.parent, bundle.host = parent, parent.host
    debit_balance(&parent.balance, charge)
    parent.bundles += 1
    note_change(parent)
    return note_gain(bundle)


cdef int return_bundle(Account* bundle) except -1:
    if bundle.parent != NULL:
        credit_balance(&bundle.parent.balance, &bundle.carved)
        bundle.parent.bundles -= 1
        note_gain(bundle.parent)
    return 0


cdef int lose_bundle(Account* bundle) except -1:
    """Leave it without a place, and with totals that say what it will have again. It gives nothing back."""
    stock_balance(&bundle.balance, bundle.reserved.cpu, &bundle.reserved.others)
    drain_balance(&bundle.balance)
    bundle.balance.gpu_total = bundle.reserved.gpu
    bundle.balance.waives_default_cpu = bundle.reserved.cpu == 0
    bundle.parent = bundle.host = NULL
    bundle.bundles = 0
    note_layout(bundle.pool)
    return note_change(bundle)


cdef Account* strictly_packed_on(Pool* group) noexcept:
    """The node that any further bundle of the group must go to, if there is one."""
    cdef Account* bundle
    if group.strategy == STRATEGY_STRICT_PACK:
        for bundle in group.members:
            if bundle.host != NULL:
                return bundle.host
    return NULL
