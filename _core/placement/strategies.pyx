# The four strategies. They speak of real nodes, also for a group inside another.

cdef struct PackHost:  # A node, with its sites.
    RankKey key
    PackSite* begin
    PackSite* end
    int64_t held  # Bundles of this group that are on it.
    int64_t cpu_free
    int64_t cpu_total
    int64_t gpu_free
    bint has_gpus

cdef struct GroupPlan:
    Packing packing
    vector[PackSite] sites  # Node by node.
    vector[PackHost] hosts
    vector[Balance] imagined  # The balances of a "what if", by site.
    bint has_layout  # Whether the sites are nodes, some of which have closer devices than others.


cdef bint host_comes_first(const PackHost& one, const PackHost& other) noexcept:
    return one.held > other.held if one.held != other.held else ranks_before(one.key, other.key)


cdef void order_hosts(vector[PackHost]* hosts, const Packing* packing, bint roomiest_first) noexcept:
    """Nodes that have part of the group come first. Then as for one request, or else by most room."""
    cdef bint wants_gpus = packing.needed.gpu > 0
    cdef PackHost* host
    cdef size_t i
    for i in range(hosts.size()):
        host = &hosts[0][i]
        if roomiest_first:
            host.key.major = -host.gpu_free if wants_gpus else host.has_gpus
            host.key.minor = -host.cpu_free
        elif wants_gpus:
            host.key.major, host.key.minor = host.gpu_free * CPUS_WORTH_A_GPU + host.cpu_free, 0
        else:
            host.key.major, host.key.minor = load_rank(host.cpu_free, host.cpu_total, host.has_gpus), 0
    sort(hosts.begin(), hosts.end(), host_comes_first)


cdef void put_closest_first(vector[PackHost]* hosts, int64_t devices) noexcept:
    cdef Demand together = whole_devices(devices)
    cdef size_t i
    for i in range(hosts.size()):
        hosts[0][i].key.major = least_distance(&hosts[0][i].begin.balance.slices, &together)
        hosts[0][i].key.minor = i
    sort(hosts.begin(), hosts.end(), host_comes_first)


cdef PackSite* site_on_host(const PackHost* host, const BundleKind* kind) noexcept:
    cdef PackSite* site = host.begin
    while site != host.end and not site_fits(site, kind):
        site += 1
    return site if site != host.end else NULL


cdef bint place_on_one_node(GroupPlan* plan) except -1:
    cdef vector[PackHost] large_enough
    cdef PackHost host
    for host in plan.hosts:
        if sums_suffice(&plan.packing, host.begin, host.end):
            large_enough.push_back(host)
    order_hosts(&large_enough, &plan.packing, False)
    if plan.has_layout and plan.packing.needed.gpu >= 2 * WHOLE_UNITS and large_enough.size() > 1:
        put_closest_first(&large_enough, plan.packing.needed.gpu // WHOLE_UNITS)
    plan.packing.steps_left = SEARCH_STEPS
    for host in large_enough:
        if pack_items(&plan.packing, host.begin, host.end):
            return True
    return False


cdef bint place_on_few_nodes(GroupPlan* plan) except -1:
    cdef vector[PackSite] sites
    cdef size_t i
    cdef Py_ssize_t j
    order_hosts(&plan.hosts, &plan.packing, True)
    for i in range(plan.hosts.size()):
        for j in range(plan.hosts[i].end - plan.hosts[i].begin):
            sites.push_back(plan.hosts[i].begin[j])
    plan.sites.swap(sites)
    plan.hosts.clear()  # They point into the former order.
    plan.packing.steps_left = SEARCH_STEPS
    return pack_items(&plan.packing, plan.sites.data(), plan.sites.data() + plan.sites.size())


cdef bint place_evenly(GroupPlan* plan) except -1:
    """Give each bundle in turn to a node that has the fewest so far."""
    cdef priority_queue[int64_pair] turns  # Negated (bundles held, position), as the largest comes out first.
    cdef vector[int64_t] held
    cdef vector[PackHost] hosts
    cdef PackItem* item
    cdef size_t i, h
    order_hosts(&plan.hosts, &plan.packing, False)
    for h in range(plan.hosts.size()):
        held.push_back(plan.hosts[h].held)
    for i in range(plan.packing.items.size()):
        item = &plan.packing.items[i]
        if i == 0 or item.kind != (item - 1).kind:
            hosts, turns = plan.hosts, priority_queue[int64_pair]()
            for h in range(hosts.size()):
                turns.push(int64_pair(-held[h], -<int64_t>h))
        while item.site == NULL and not turns.empty():
            h = -turns.top().second
            turns.pop()
            hosts[h].begin = site_on_host(&hosts[h], item.kind)  # Earlier sites stay full for this kind.
            if hosts[h].begin != NULL:
                assign_item(item, hosts[h].begin)
                held[h] += 1
                turns.push(int64_pair(-held[h], -<int64_t>h))
        if item.site == NULL:
            unassign_items(&plan.packing)
            return False
    return True


cdef struct NodeMatching:
    vector[int] kind_on  # By host: the kind that has it, NODE_IS_VACANT or NODE_IS_BARRED.
    vector[size_t] next_host  # By kind: no vacant host before this one fits it.

cdef enum:
    NODE_IS_VACANT = -1
    NODE_IS_BARRED = -2


cdef Py_ssize_t vacant_host(GroupPlan* plan, NodeMatching* matching, int kind) noexcept:
    cdef size_t h
    for h in range(matching.next_host[kind], plan.hosts.size()):
        if matching.kind_on[h] == NODE_IS_VACANT and site_on_host(&plan.hosts[h], &plan.packing.kinds[kind]):
            matching.next_host[kind] = h
            return h
    matching.next_host[kind] = plan.hosts.size()
    return -1


cdef bint match_one_more(GroupPlan* plan, NodeMatching* matching, int kind) except -1:
    """Win a node for `kind`, by the shortest chain of kinds that each give one up and take another."""
    cdef unordered_map[int, pair[int, size_t]] gives_up  # kind: (to which kind, which host)
    cdef vector[int] reached
    cdef Py_ssize_t won = vacant_host(plan, matching, kind)
    cdef size_t h, turn = 0
    cdef int holder, taker, last = kind
    reached.push_back(kind)
    while won < 0 and turn < reached.size():
        taker = reached[turn]
        turn += 1
        for h in range(plan.hosts.size()):
            holder = matching.kind_on[h]
            if holder < 0 or holder == kind or gives_up.count(holder):
                continue
            if site_on_host(&plan.hosts[h], &plan.packing.kinds[taker]):
                gives_up[holder] = pair[int, size_t](taker, h)
                reached.push_back(holder)
                won, last = vacant_host(plan, matching, holder), holder
                if won >= 0:
                    break
    if won < 0:
        return False
    matching.kind_on[won] = last
    while last != kind:
        matching.kind_on[gives_up[last].second] = gives_up[last].first
        last = gives_up[last].first
    return True


cdef bint place_on_distinct_nodes(GroupPlan* plan) except -1:
    """A bipartite matching of bundles to nodes, so it is exact."""
    cdef Packing* packing = &plan.packing
    cdef NodeMatching matching
    cdef vector[size_t] next_item  # By kind.
    cdef size_t i, h
    cdef int kind
    if packing.items.size() > plan.hosts.size():
        return False
    order_hosts(&plan.hosts, &plan.packing, False)
    for h in range(plan.hosts.size()):
        matching.kind_on.push_back(NODE_IS_BARRED if plan.hosts[h].held else NODE_IS_VACANT)
    matching.next_host.resize(packing.kinds.size())
    for i in range(packing.items.size()):
        kind = packing.items[i].kind - packing.kinds.data()
        if <size_t>kind == next_item.size():
            next_item.push_back(i)
        if not match_one_more(plan, &matching, kind):
            return False
    for h in range(plan.hosts.size()):
        kind = matching.kind_on[h]
        if kind >= 0:
            assign_item(&packing.items[next_item[kind]], site_on_host(&plan.hosts[h], &packing.kinds[kind]))
            next_item[kind] += 1
    return True


cdef bint place_group(GroupPlan* plan, GroupStrategy strategy) except -1:
    """Assign every item or none. PACK and SPREAD try their strict forms first, and at last take any fit."""
    if not sums_suffice(&plan.packing, plan.sites.data(), plan.sites.data() + plan.sites.size()):
        return False
    if strategy == STRATEGY_STRICT_SPREAD:
        return place_on_distinct_nodes(plan)
    if strategy == STRATEGY_STRICT_PACK or plan.hosts.size() == 1:
        return place_on_one_node(plan)
    if strategy == STRATEGY_PACK:
        return place_on_one_node(plan) or place_on_few_nodes(plan)
    return place_on_distinct_nodes(plan) or place_evenly(plan) or place_on_few_nodes(plan)
