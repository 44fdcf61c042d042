# Nodes joining and leaving the cluster.

cdef extern from "<algorithm>" nogil:
    Iterator find_item "std::find"[Iterator, Item](Iterator first, Iterator last, const Item& item)

MAX_NODE_CPUS = 10**7  # Keeps loads, and the debts of any number of grants, within 64 bits.
MAX_NODE_GPUS = 2**16


cdef check_node_size(str name, units, limit):
    if units > limit * WHOLE:
        raise ValueError(f"A node has at most {limit:,} {name}s, but this one is given {units // WHOLE:,}.")


cdef Account* open_node(Pool* cluster, const Demand* size, _Vocabulary vocabulary, descriptions) except NULL:
    check_node_size("CPU", size.cpu, MAX_NODE_CPUS)
    check_node_size("GPU", size.gpu, MAX_NODE_GPUS)
    cdef size_t count = (size.gpu + WHOLE_UNITS - 1) // WHOLE_UNITS
    cdef vector[Card] cards = read_cards(vocabulary, descriptions, count)
    cdef int64_t number = cluster.next_slot
    cdef Account* node = new_account(cluster, number, number)
    cdef DeviceSlice device
    cdef size_t i
    cluster.members.push_back(node)
    node.host, node.is_pinned = node, True  # A node keeps its number.
    node.cards.swap(cards)
    stock_balance(&node.balance, size.cpu, &size.others)
    for i in range(node.cards.size()):
        device.device, device.card = i, &node.cards[i]
        add_slice(&node.balance, &device, min(size.gpu, <int64_t>WHOLE_UNITS))
        cluster.has_layout |= device.card.island >= 0 or device.card.numa != node.cards[0].numa
    for i in range(size.others.size()):
        cluster.holders[size.others[i].resource].push_back(number)
    for i in range(vocabulary.implicit.size()):
        give_implicit_resource(node, vocabulary.implicit[i])
    return node


cdef int give_implicit_resource(Account* node, int resource) except -1:
    if find_stock(&node.balance, resource) != NULL:
        return 0
    add_stock(&node.balance, resource, WHOLE_UNITS, WHOLE_UNITS)
    if node.expected_grants:
        add_stock(&node.expected, resource, WHOLE_UNITS, 0)
    node.pool.holders[resource].push_back(node.member)
    return note_gain(node)


cdef int close_node(Account* node) except -1:
    cdef Pool* cluster = node.pool
    cdef int64_t number = node.member
    cdef vector[int64_t]* holders
    cdef size_t i
    for i in range(node.balance.stocks.size()):
        holders = &cluster.holders[node.balance.stocks[i].resource]
        holders.erase(find_item(holders.begin(), holders.end(), number))
    refresh_tallies(cluster)
    untally_account(node)
    unrank_account(node)
    cluster.members.erase(find_item(cluster.members.begin(), cluster.members.end(), node))
    cluster.accounts.erase(number)
    return 0
