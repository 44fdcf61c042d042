# Nodes joining and leaving the cluster.

cdef extern from "<algorithm>" nogil:
    Iterator find_item "std::find"[Iterator, Item](Iterator first, Iterator last, const Item& item)

MAX_NODE_CPUS = 10**7  # Keeps loads, and the debts of any number of grants, within 64 bits.
MAX_NODE_GPUS = 2**16


cdef check_node_size(str name, units, limit):
    if units > limit * WHOLE:
        raise ValueError(f"A node has at most {limit:,} {name}s, but this one is given {units // WHOLE:,}.")


cdef Account* open_node(Pool* cluster, int64_t number, const Demand* size) except NULL:
    check_node_size("CPU", size.cpu, MAX_NODE_CPUS)
    check_node_size("GPU", size.gpu, MAX_NODE_GPUS)
    cdef Account* node = add_account(cluster, number)
    cdef size_t i
    node.host, node.is_pinned = node, True  # A node keeps its number.
    stock_balance(&node.balance, size.cpu, &size.others)
    while node.balance.gpu_total < size.gpu:
        add_slice(&node.balance, node.balance.slices.size(), min(size.gpu, <int64_t>WHOLE_UNITS))
    for i in range(size.others.size()):
        cluster.holders[size.others[i].resource].push_back(number)
    return node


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
