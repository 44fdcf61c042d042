# What a node or a bundle has, and what is taken from it. Searches try their ideas on copies of these.

cdef struct ResourceStock:
    int resource
    int64_t total
    int64_t free

cdef struct Balance:
    int64_t cpu_free  # Negative during a debt.
    int64_t gpu_free
    int64_t cpu_total
    int64_t gpu_total
    bint waives_default_cpu
    vector[DeviceSlice] slices  # Ascending by device, but for those that replaced a failed one.
    vector[ResourceStock] stocks  # Everything but CPU and GPU, ascending by resource.

cdef struct Charge:
    int64_t cpu
    bint cpu_is_lent
    vector[DeviceShare] shares
    vector[NamedAmount] others


cdef inline ResourceStock* find_stock(const Balance* balance, int resource) noexcept:
    cdef size_t middle, low = 0, high = balance.stocks.size()
    while low < high:
        middle = (low + high) >> 1
        if balance.stocks[middle].resource == resource:
            return <ResourceStock*>&balance.stocks[middle]
        if balance.stocks[middle].resource < resource:
            low = middle + 1
        else:
            high = middle
    return NULL


cdef inline int64_t stock_free(const Balance* balance, int resource) noexcept:
    cdef const ResourceStock* stock = find_stock(balance, resource)
    return 0 if stock == NULL else stock.free


cdef inline int64_t cpu_available(const Balance* balance) noexcept:
    return max(balance.cpu_free, 0)


cdef inline int64_t cpu_demanded(const Balance* balance, const Demand* demand) noexcept:
    return 0 if demand.default_cpu and balance.waives_default_cpu else demand.cpu


cdef inline bint balance_fits(const Balance* balance, const Demand* demand) noexcept:
    cdef size_t i
    if demand.gpu > balance.gpu_free or cpu_demanded(balance, demand) > cpu_available(balance):
        return False
    for i in range(demand.others.size()):
        if demand.others[i].units > stock_free(balance, demand.others[i].resource):
            return False
    return demand.gpu == 0 or slices_fit(&balance.slices, demand)


cdef bint could_fit_but_for_gpus(const Balance* balance, const Demand* demand) noexcept:
    """Whether it fits when nothing is taken."""
    cdef const ResourceStock* stock
    cdef size_t i
    for i in range(demand.others.size()):
        stock = find_stock(balance, demand.others[i].resource)
        if stock == NULL or demand.others[i].units > stock.total:
            return False
    return cpu_demanded(balance, demand) <= balance.cpu_total


cdef bint gpus_could_fit(const Balance* balance, const Demand* demand) noexcept:
    cdef int64_t wanted = demand.gpu
    cdef size_t i
    if not demand.is_picky:
        return wanted <= balance.gpu_total  # Enough, as a total too is a fraction or whole.
    for i in range(balance.slices.size()):
        if share_of(balance.slices[i].card, demand) <= balance.slices[i].owned:
            wanted -= WHOLE_UNITS
    return wanted <= 0


cdef bint fits_but_for_cpus(const Balance* balance, const Charge* charge) noexcept:
    cdef const DeviceSlice* slice
    cdef size_t i
    for i in range(charge.others.size()):
        if charge.others[i].units > stock_free(balance, charge.others[i].resource):
            return False
    for i in range(charge.shares.size()):
        slice = &balance.slices[charge.shares[i].position]
        if slice.owned and charge.shares[i].units > slice.free:
            return False
    return True


@cython.cdivision(True)
cdef int64_t balance_capacity(const Balance* balance, const Demand* demand, int64_t at_most) noexcept:
    """How many copies of the demand fit together."""
    cdef size_t i
    if cpu_demanded(balance, demand):
        at_most = min(at_most, cpu_available(balance) // demand.cpu)
    for i in range(demand.others.size()):
        at_most = min(at_most, stock_free(balance, demand.others[i].resource) // demand.others[i].units)
    if demand.gpu and at_most:
        at_most = min(at_most, slices_capacity(&balance.slices, demand))
    return at_most


cdef inline int draft_charge(const Balance* balance, const Demand* demand, Charge* charge) except -1:
    """Write down what a demand that fits would take."""
    charge.cpu = cpu_demanded(balance, demand)
    charge.cpu_is_lent = False
    charge.others = demand.others
    return pick_shares(&balance.slices, demand, &charge.shares)


cdef void trim_charge(const Balance* balance, Charge* charge) noexcept:
    """Cut a charge down to the part that is free."""
    cdef size_t i
    charge.cpu = min(charge.cpu, cpu_available(balance))
    for i in range(charge.others.size()):
        charge.others[i].units = min(charge.others[i].units, stock_free(balance, charge.others[i].resource))
    for i in range(charge.shares.size()):
        charge.shares[i].units = min(charge.shares[i].units, balance.slices[charge.shares[i].position].free)


cdef inline void shift_balance(Balance* balance, const Charge* charge, int sign) noexcept:
    cdef ResourceStock* stock
    cdef DeviceSlice* slice
    cdef size_t i
    if not charge.cpu_is_lent:
        balance.cpu_free += sign * charge.cpu
    for i in range(charge.others.size()):
        stock = find_stock(balance, charge.others[i].resource)
        stock.free += sign * charge.others[i].units
    for i in range(charge.shares.size()):
        slice = &balance.slices[charge.shares[i].position]
        if slice.owned:
            slice.free += sign * charge.shares[i].units
            balance.gpu_free += sign * charge.shares[i].units


cdef inline void debit_balance(Balance* balance, const Charge* charge) noexcept:
    shift_balance(balance, charge, -1)


cdef inline void credit_balance(Balance* balance, const Charge* charge) noexcept:
    shift_balance(balance, charge, 1)


cdef void refill_balance(Balance* balance) noexcept:
    cdef size_t i
    balance.cpu_free, balance.gpu_free = balance.cpu_total, balance.gpu_total
    for i in range(balance.stocks.size()):
        balance.stocks[i].free = balance.stocks[i].total
    for i in range(balance.slices.size()):
        balance.slices[i].free = balance.slices[i].owned


cdef void drain_balance(Balance* balance) noexcept:
    """Leave the totals, and nothing to grant."""
    cdef size_t i
    balance.cpu_free = balance.gpu_free = 0
    for i in range(balance.slices.size()):
        balance.slices[i].free = 0
    for i in range(balance.stocks.size()):
        balance.stocks[i].free = 0


cdef int stock_balance(Balance* balance, int64_t cpu, const vector[NamedAmount]* others) except -1:
    """Start a balance afresh, without devices."""
    cdef size_t i
    balance.cpu_total = balance.cpu_free = cpu
    balance.gpu_total = balance.gpu_free = 0
    balance.slices.clear()
    balance.stocks.clear()
    for i in range(others.size()):
        balance.stocks.push_back(ResourceStock(others[0][i].resource, others[0][i].units, others[0][i].units))
    return 0


cdef int add_stock(Balance* balance, int resource, int64_t total, int64_t free) except -1:
    cdef size_t at = balance.stocks.size()
    while at and balance.stocks[at - 1].resource > resource:
        at -= 1
    balance.stocks.insert(balance.stocks.begin() + at, ResourceStock(resource, total, free))
    return 0


cdef int add_slice(Balance* balance, const DeviceSlice* source, int units) except -1:
    balance.slices.push_back(DeviceSlice(source.device, units, units, source.card))
    balance.gpu_total += units
    balance.gpu_free += units
    return 0


cdef void void_slice(Balance* balance, int position) noexcept:
    balance.gpu_total -= balance.slices[position].owned
    balance.gpu_free -= balance.slices[position].free
    balance.slices[position].owned = balance.slices[position].free = 0


cdef int position_of(const Balance* balance, int device) noexcept:
    """-1 if the balance has no part of the device, or if that has failed."""
    cdef int position
    for position in range(<int>balance.slices.size()):
        if balance.slices[position].device == device and balance.slices[position].owned:
            return position
    return -1
