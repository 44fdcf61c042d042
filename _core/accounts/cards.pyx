# What each GPU is: its size, its model, and how it is joined to the node's others.

cdef enum:
    NO_SHARE = WHOLE_UNITS + 1  # What a request would take of a device that cannot serve it.
    MOST_WEIGHED_CARDS = 64  # Choosing close devices costs the cube of their number.

cdef struct Card:
    int64_t memory  # In bytes, or 0 if that is not known.
    vector[int] other_models  # The resources that name some of the node's devices, but not this one.
    int kind  # Equal for the node's cards of one size and model.
    int island  # Cards with the same number, from 0 up, are joined by NVLink.
    int numa
    int64_t trait  # Rises with its size and differs with its place, so that unlike nodes seldom rank alike.
    bint is_among_mixed  # These two describe the node: it has several kinds of card,
    bint is_among_uneven  # and some pairs of them are closer than others.

cdef enum Distance:  # Between the farthest two of some devices.
    ONE_ISLAND
    ONE_NUMA_NODE
    FAR_APART


cdef uint64_t scrambled(uint64_t value) noexcept:
    cdef uint64_t golden = 0x9E3779B97F4A7C15ULL
    value = (value + 1) * golden
    value = (value ^ (value >> 32)) * golden
    return value ^ (value >> 29)


cdef inline bint cards_are_alike(Card* one, Card* other) noexcept:
    return one.memory == other.memory and one.other_models == other.other_models


cdef inline bint are_linked(const Card* one, const Card* other) noexcept:
    return one.island >= 0 and one.island == other.island


cdef inline int affinity(const Card* one, const Card* other) noexcept:
    """One NVLink counts for more than any number of pairs on one NUMA node."""
    return are_linked(one, other) * MOST_WEIGHED_CARDS * MOST_WEIGHED_CARDS + (one.numa == other.numa)


@cython.cdivision(True)
cdef int picky_share(const Card* card, const Demand* demand) noexcept:
    cdef size_t i, j
    for i in range(card.other_models.size()):
        for j in range(demand.others.size()):
            if demand.others[j].resource == card.other_models[i]:
                return NO_SHARE
    if demand.gpu_memory == 0:
        return min(demand.gpu, <int64_t>WHOLE_UNITS)
    if demand.gpu_memory > card.memory * WHOLE_UNITS:
        return NO_SHARE
    return (demand.gpu_memory + card.memory - 1) // card.memory  # Up, so that bytes never overbook.


cdef inline int share_of(const Card* card, const Demand* demand) noexcept:
    """What a request for GPUs would take of this device."""
    return picky_share(card, demand) if demand.is_picky else min(demand.gpu, <int64_t>WHOLE_UNITS)


cdef vector[Card] read_cards(_Vocabulary vocabulary, descriptions, Py_ssize_t count):
    """Each description is (bytes, names of its model's resources, island, NUMA node)."""
    cdef vector[Card] cards
    cdef Card* card
    cdef Py_ssize_t i
    descriptions = list(descriptions) or [(0, (), -1, -1)] * count
    if len(descriptions) != count:
        raise ValueError(f"A node has {count} GPUs, but {len(descriptions)} are described.")
    models, kinds = {name for description in descriptions for name in description[1]}, {}
    cards.resize(count)
    for i, (memory, names, island, numa) in enumerate(descriptions):
        if not (0 <= memory <= MAX_AMOUNT and -1 <= island < 2**31 and -1 <= numa < 2**31):
            raise ValueError(f"A GPU cannot have {memory} bytes, the island {island} and NUMA node {numa}.")
        card = &cards[i]
        card.memory, card.island, card.numa = memory, island, numa
        card.other_models = [vocabulary.number(name) for name in sorted(models.difference(names))]
        card.kind = kinds.setdefault((memory, frozenset(names)), len(kinds))
    cdef bint is_uneven = count <= MOST_WEIGHED_CARDS and has_uneven_pairs(&cards)
    for i in range(count):
        cards[i].is_among_mixed, cards[i].is_among_uneven = len(kinds) > 1, is_uneven
        cards[i].trait = 64 * (cards[i].memory >> 30)
        if is_uneven:
            cards[i].trait += scrambled(64 * cards[i].island + cards[i].numa) % 63
        else:
            cards[i].trait += 63 * (cards[i].island >= 0)  # Nodes with NVLink are left for work that uses it.
    return cards


cdef bint has_uneven_pairs(const vector[Card]* cards) noexcept:
    cdef size_t i, j
    for i in range(2, cards.size()):
        for j in range(i):
            if affinity(&cards[0][i], &cards[0][j]) != affinity(&cards[0][0], &cards[0][1]):
                return True
    return False
