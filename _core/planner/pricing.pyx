# Finds better columns for the autoscaler's linear program, which gives each kind of request a price.
#
# A load is a node with requests on it. A step takes a few off, fills the node again in a randomised order,
# and keeps the result unless it is worth less.

cdef struct PlanEntry:
    size_t item
    int64_t count

cdef struct PlanLoad:
    size_t bin
    PlanCapacity free
    vector[PlanEntry] entries  # In the order of their arrival, which decides their devices.

cdef double NOISE = 0.3  # On each request's merit, so that fills differ.


@cython.final
@cython.auto_pickle(False)
cdef class LoadSearch:
    cdef ordered_map[int64_t, vector[PlanItem]] items_by_size  # Bytes are another share of each size of GPU.
    cdef vector[int64_t] sizes  # By bin.
    cdef PlanItem* items  # As they are on the bin at hand.
    cdef size_t item_count
    cdef vector[PlanCapacity] capacities  # By bin, like `guests`.
    cdef vector[vector[size_t]] guests  # Ascending by GPUs.
    cdef vector[double] prices  # By item, like `spare`.
    cdef vector[int64_t] spare  # How many are not in the load at hand.
    cdef uint64_t draws
    cdef readonly int64_t work
    cdef vector[size_t] fitting  # These three are scratch.
    cdef vector[double] weights, scarcity

    def __init__(self, items_by_size, capacities, guests):
        cdef size_t at, item
        self.item_count = min(map(len, items_by_size.values()), default=0)
        for size, items in items_by_size.items():
            self.items_by_size[size].resize(self.item_count)
            for item in range(self.item_count):
                read_item(items[item], &self.items_by_size[size][item])
        self.sizes = [capacity[3] for capacity in capacities]
        self.capacities.resize(len(capacities))
        self.guests.resize(len(capacities))
        for at in range(self.capacities.size()):
            read_capacity(capacities[at], &self.capacities[at])
            self.turn_to(at)
            self.guests[at] = sorted(guests[at], key=self._gpu_of)
            for item in range(self.item_count):
                check_resources(&self.capacities[at], &self.items[item])

    cdef int turn_to(self, size_t bin) except -1:
        self.items = self.items_by_size.at(self.sizes.at(bin)).data()
        return 0

    def _gpu_of(self, size_t item):
        if item >= self.item_count:
            raise IndexError(f"There is no kind of request {item}.")
        return self.items[item].gpu

    def enrich(self, starts, prices, counts, int steps):
        cdef PlanLoad load, trial
        cdef size_t item
        cdef int step
        if not len(prices) == len(counts) == <Py_ssize_t>self.item_count:
            raise ValueError(f"Each of the {self.item_count} kinds of request needs a price and a count.")
        self.prices, self.spare = prices, counts
        found = []
        for bin, contents in starts:
            load.bin, load.free = bin, self.capacities.at(bin)
            load.entries.clear()
            self.turn_to(bin)
            for item, count in sorted(contents, key=lambda entry: -self._gpu_of(entry[0])):
                self.add(&load, item, min(count, self.spare[item]))
            for step in range(steps):
                trial = load
                self.unload_some(&trial)
                self.fill(&trial)
                if self.price_of(&trial) >= self.price_of(&load):
                    load = trial
                else:
                    self.shift_spare(&trial, 1)
                    self.shift_spare(&load, -1)
            found.append((self.price_of(&load), bin, contents_of(&load)))
            self.shift_spare(&load, 1)
        return found

    cdef int64_t add(self, PlanLoad* load, size_t item, int64_t most) except -1:
        cdef int64_t count = take_items(&load.free, &self.items[item], most)
        if count:
            self.spare[item] -= count
            load.entries.push_back(PlanEntry(item, count))
        return count

    cdef int unload_some(self, PlanLoad* load) except -1:
        """Load the rest again. Now and then one of those finds no device, and stays off too."""
        cdef size_t at, kept = 0, size = load.entries.size()
        cdef PlanEntry entry
        self.shift_spare(load, 1)
        for at in range(1 + self.below(3 if self.below(8) else size) if size else 0):
            load.entries[self.below(size)].count = 0
        load.free = self.capacities[load.bin]
        self.work += 8 + 4 * size
        for at in range(size):
            entry = load.entries[at]
            if entry.count:
                entry.count = take_items(&load.free, &self.items[entry.item], entry.count)
                self.spare[entry.item] -= entry.count
                load.entries[kept] = entry
                kept += entry.count > 0
        load.entries.resize(kept)
        return 0

    @cython.cdivision(True)
    cdef int fill(self, PlanLoad* load) except -1:
        """Add what is dearest for its size until nothing fits. Each fill weighs the resources anew."""
        cdef const vector[size_t]* candidates = &self.guests[load.bin]
        cdef size_t at, item, pick
        cdef int64_t most
        # Greed favours a high price over a good ratio. Most fills have little.
        cdef double greed = 3 * self.chance() * self.chance() * self.chance()
        self.weights.resize(load.free.amounts.size() + 1)
        for at in range(self.weights.size()):
            self.weights[at] = self.chance() * self.chance() + 0.01
        while self.keep_fitting(candidates, &load.free):
            candidates = &self.fitting
            pick = self.best_buy(&load.free, greed)
            item = self.fitting[pick]
            # Small requests go in many at a time, so that a fill stays short.
            most = most_by_sums(&load.free, &self.items[item], self.spare[item])
            if not self.add(load, item, max(most // 4, <int64_t>1)):
                self.fitting.erase(self.fitting.begin() + pick)
        return 0

    cdef bint keep_fitting(self, const vector[size_t]* candidates, const PlanCapacity* free) except -1:
        cdef size_t at, item, kept = 0
        cdef int64_t gpu = free_gpu(free)
        self.fitting.resize(candidates.size())
        for at in range(candidates.size()):
            item = self.fitting[kept] = candidates[0][at]
            if self.items[item].gpu > gpu:
                break
            kept += (self.spare[item] > 0) & (self.prices[item] > 0) & may_fit(free, &self.items[item])
        self.fitting.resize(kept)
        self.work += 8 + kept  # Adding a request costs about as much as weighing eight.
        return kept > 0

    @cython.cdivision(True)
    cdef size_t best_buy(self, const PlanCapacity* free, double greed) except? 0:
        cdef size_t at, resource, best = 0, resources = free.amounts.size()
        cdef double burden, merit, best_merit = -1
        cdef const PlanItem* item
        self.scarcity = self.weights
        for resource in range(resources):
            self.scarcity[resource] /= free.amounts[resource] + 1.0
        self.scarcity[resources] /= free_gpu(free) + 1.0
        for at in range(self.fitting.size()):
            item = &self.items[self.fitting[at]]
            burden = greed + item.gpu * self.scarcity[resources] + 1e-12
            for resource in range(resources):
                burden += item.amounts[resource] * self.scarcity[resource]
            merit = self.prices[self.fitting[at]] * (1 + NOISE * self.chance()) / burden
            if merit > best_merit:
                best, best_merit = at, merit
        return best

    cdef double price_of(self, const PlanLoad* load) noexcept:
        cdef double price = 0
        cdef size_t at
        for at in range(load.entries.size()):
            price += self.prices[load.entries[at].item] * load.entries[at].count
        return price

    cdef void shift_spare(self, const PlanLoad* load, int sign) noexcept:
        cdef size_t at
        for at in range(load.entries.size()):
            self.spare[load.entries[at].item] += sign * load.entries[at].count

    cdef inline double chance(self) noexcept:
        """From 0 up to 1, in a sequence that is the same on every run."""
        self.draws = self.draws * 6364136223846793005ULL + 1442695040888963407ULL
        return (self.draws >> 11) * 2.0**-53

    cdef inline size_t below(self, size_t end) noexcept:
        return <size_t>(self.chance() * end)


cdef tuple contents_of(const PlanLoad* load):
    cdef ordered_map[size_t, int64_t] counts
    cdef size_t at
    for at in range(load.entries.size()):
        counts[load.entries[at].item] += load.entries[at].count
    return tuple([(entry.first, entry.second) for entry in counts])
