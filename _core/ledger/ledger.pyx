# The ledger as Python sees it: numbers are looked up and checked here, before anything changes.

CLUSTER = 0


class LedgerError(RuntimeError):
    """A double or stale release, or an unknown node or group. The ledger is unchanged."""


@cython.final
@cython.binding(False)  # The interpreter has a quicker way to call built-in methods.
@cython.auto_pickle(False)
cdef class Ledger:
    """Nodes, groups and grants, each known by a number that is never reused. Grants are never 0."""

    cdef Pool cluster
    cdef ordered_map[int64_t, Pool] groups
    cdef GrantTable grants
    cdef dict terms  # By group.
    cdef _Vocabulary vocabulary
    cdef _Placer placer
    cdef int64_t groups_added
    cdef size_t implicit_given  # How many of the implicit resources the nodes have.
    cdef vector[AccountPointer] retired  # Each comes after the bundles that were carved from it.
    cdef ordered_set[int64_pair] damaged  # The group and slot of every bundle that may be short of a device.
    cdef vector[GrantRecord] stand_ins  # For the bundles of the groups in the latest list of `records`.

    def __cinit__(self, policy="least_stranding"):
        self.terms, self.vocabulary, self.placer = {}, _Vocabulary(), _Placer(policy)
        grow_grant_table(&self.grants)

    def shape(self, amounts, bint default_cpu=False):
        cdef Shape shape = self.vocabulary.shape(amounts, default_cpu)
        cdef Account* node
        while self.implicit_given < self.vocabulary.implicit.size():
            for node in self.cluster.members:
                give_implicit_resource(node, self.vocabulary.implicit[self.implicit_given])
            self.implicit_given += 1
        return shape

    # Nodes.

    def add_node(self, amounts, cards=()):
        cdef Shape shape = self.vocabulary.shape(amounts, False)
        return open_node(&self.cluster, &shape.demand, self.vocabulary, cards).member

    def remove_node(self, int64_t node):
        cdef Account* host = self.member(0, node)
        cdef vector[AccountPointer] bundles = self.bundles_on(host)
        cdef Account* bundle
        cdef int64_t grants = host.grants
        for bundle in bundles:
            grants += bundle.grants
        if grants:
            raise LedgerError(f"Node {node} still has {grants} grants. Release them before removing it.")
        groups = set()
        for bundle in bundles:
            if bundle.is_retired:
                self.forget_retired(bundle)
            else:
                groups.add(bundle.pool.number)
                lose_bundle(bundle)
        close_node(host)
        return sorted(groups)

    def set_open(self, int64_t node, bint is_open):
        cdef Account* host = self.member(0, node)
        cdef vector[AccountPointer] bundles = self.bundles_on(host)
        cdef Account* bundle
        if is_open and host.closures == host.is_cordoned:
            raise LedgerError(f"Node {node} cannot be opened more often than it was closed.")
        host.closures += -1 if is_open else 1
        note_gain(host)
        for bundle in bundles:
            note_gain(bundle)

    def cordon(self, int64_t node):
        if not self.member(0, node).is_cordoned:
            self.set_open(node, False)
            self.member(0, node).is_cordoned = True

    def vacate(self, int64_t node):
        cdef vector[AccountPointer] bundles = self.bundles_on(self.member(0, node))
        cdef Account* bundle
        groups = set()
        while not bundles.empty():  # Inner ones first.
            bundle = bundles.back()
            bundles.pop_back()
            if not (bundle.grants or bundle.bundles or bundle.is_retired):
                groups.add(bundle.pool.number)
                return_bundle(bundle)
                lose_bundle(bundle)
        return sorted(groups)

    def remove_device(self, int64_t node, int device):
        cdef Account* host = self.member(0, node)
        cdef vector[AccountPointer] bundles = self.bundles_on(host)
        cdef Account* bundle
        if not 0 <= device < <int>host.cards.size():
            raise LedgerError(f"Node {node} has no device {device}.")
        void_device(host, device)
        for bundle in bundles:
            if void_device(bundle, device):
                self.damaged.insert(int64_pair(bundle.pool.number, bundle.slot))
                note_layout(bundle.pool)

    # Grants.

    def grant(self, Shape shape, int64_t group=0, int64_t bundle=-1, NodeSet nodes=None, int64_t prefer=-1):
        cdef FitQuery query = fit_query(self.vocabulary.demand_of(shape), nodes)
        cdef Account* named = self.named_member(group, bundle)
        cdef Account* account = self.placer.place(self.pool(group), named, &query, prefer)
        if account == NULL:
            return 0
        cdef GrantRecord* grant = vacant_grant(&self.grants)
        draft_charge(&account.balance, query.demand, &grant.charge)
        if named != NULL:
            if account != named:
                swap_indices(account, named)
            pin_bundle(account)
        self.placer.learn(account.pool, &grant.charge)
        return enter_grant(&self.grants, grant, account)

    def release(self, int64_t grant):
        strike_grant(&self.grants, self.record(grant))

    def lend(self, int64_t grant):
        set_cpu_lent(self.record(grant), True)

    def reclaim(self, int64_t grant):
        set_cpu_lent(self.record(grant), False)

    def expect_end(self, int64_t grant, bint expected):
        set_expected(self.record(grant), expected)

    def grant_node(self, int64_t grant):
        return self.record(grant).account.host.member

    def grant_bundle(self, int64_t grant):
        cdef Account* account = self.record(grant).account
        return -1 if is_cluster(account.pool) else account.member

    def grant_devices(self, int64_t grant):
        return report_shares(self.record(grant))

    def grant_amounts(self, int64_t grant):
        return report_charge(&self.record(grant).charge, self.vocabulary.names)

    # What would fit.

    def could_ever_fit(self, Shape shape, int64_t group=0, int64_t bundle=-1, NodeSet nodes=None):
        cdef FitQuery query = fit_query(self.vocabulary.demand_of(shape), nodes)
        return could_ever_place(self.pool(group), self.named_member(group, bundle), &query)

    def fits_later(self, Shape shape, int64_t group=0, int64_t bundle=-1, NodeSet nodes=None):
        cdef FitQuery query = fit_query(self.vocabulary.demand_of(shape), nodes)
        return could_place_later(self.pool(group), self.named_member(group, bundle), &query)

    def fit_after(self, Shape shape, int64_t group, int64_t bundle, NodeSet nodes, ending):
        cdef Outlook outlook
        cdef GrantRecord* grant
        if not self.foresee(shape, group, bundle, nodes, ending, &outlook):
            return None
        return [grant.number for grant in outlook.ended]

    def hold_back(self, Shape shape, int64_t group, int64_t bundle, NodeSet nodes, ending):
        cdef Outlook outlook
        if not self.foresee(shape, group, bundle, nodes, ending, &outlook):
            return 0
        cdef GrantRecord* grant = vacant_grant(&self.grants)
        draft_charge(&outlook.balance, &shape.demand, &grant.charge)
        trim_charge(&outlook.account.balance, &grant.charge)
        return enter_grant(&self.grants, grant, outlook.account)

    # Groups.

    def reserve(self, shapes, strategy, int64_t within=0, nodes=None):
        cdef _GroupTerms terms = _GroupTerms(self.vocabulary, shapes, nodes)
        cdef GroupStrategy rule = strategy_named(strategy)
        cdef Pool* outer = self.pool(within)
        cdef _Reservation reservation = _Reservation(terms)
        if terms.kinds.size() == 1:
            self.offer_best(reservation, outer)
        elif not self.offer_one_node(reservation, rule, outer):
            reservation.offer_all(outer)
        if not reservation.search(rule, NULL):
            return 0
        cdef Pool* group = self.open_group(terms, rule, outer, range(terms.kinds.size()))
        cdef Account* bundle
        reservation.commit(group)
        for bundle in group.members:
            self.placer.learn(outer, &bundle.carved)
        return group.number

    def could_reserve(self, shapes, strategy, int64_t within=0, nodes=None, ending=()):
        cdef _Reservation reservation = _Reservation(_GroupTerms(self.vocabulary, shapes, nodes))
        cdef GroupStrategy rule = strategy_named(strategy)
        cdef vector[GrantPointer] records = self.records(() if ending is None else ending)
        reservation.is_for_ever = ending is None
        reservation.offer_all(self.pool(within))
        reservation.imagine(&records if ending is not None else NULL)
        return reservation.search(rule, NULL)

    def reserve_after(self, shapes, strategy, int64_t within, nodes, ending):
        cdef _Reservation reservation = _Reservation(_GroupTerms(self.vocabulary, shapes, nodes))
        cdef GroupStrategy rule = strategy_named(strategy)
        cdef vector[GrantPointer] records = self.records(ending)
        reservation.offer_all(self.pool(within))
        reservation.imagine(&records)
        return reservation.needed_of(&records) if reservation.search(rule, NULL) else None

    def could_reserve_later(self, shapes, strategy, int64_t within=0, nodes=None):
        cdef _GroupTerms terms = _GroupTerms(self.vocabulary, shapes, nodes)
        cdef GroupStrategy rule = strategy_named(strategy)
        cdef Pool* outer = self.pool(within)
        cdef _Reservation reservation
        cdef size_t i
        if is_cluster(outer) and outer.members.size() > SHORTLIST_LENGTH:  # A few nodes are often enough.
            reservation = _Reservation(terms)
            for i in range(<size_t>SHORTLIST_LENGTH):
                reservation.offer(outer.members[i])
            reservation.imagine_later()
            if reservation.search(rule, NULL):
                return True
        reservation = _Reservation(terms)
        reservation.offer_all(outer)
        reservation.imagine_later()
        return reservation.search(rule, NULL)

    def repair(self, int64_t group, nodes=None, size_t end=MAX_BUNDLES):
        self.group(group)
        cdef _GroupTerms terms = self.terms[group]
        if nodes is not None:
            terms = _GroupTerms(self.vocabulary, terms.shapes, nodes)
        cdef Pool* pool = self.group(group)
        cdef _Reservation reservation = _Reservation(terms)
        reservation.end = min(end, reservation.end)
        reservation.offer_all(pool.outer, strictly_packed_on(pool))
        if not reservation.search(pool.strategy, pool):
            return False
        reservation.commit(pool)
        self.adopt_terms(pool, terms)
        return True

    def unreserve(self, int64_t group):
        cdef Pool* pool = self.group(group)
        cdef vector[AccountPointer] bundles = self.bundles_of(pool)
        cdef Account* bundle
        cdef int64_t grants = 0
        for bundle in bundles:
            grants += bundle.grants
        if grants or pool.inner_groups:
            raise LedgerError(
                f"Group {group} still has {grants} grants and {pool.inner_groups} inner groups. "
                f"Give them back first."
            )
        for bundle in bundles:
            return_bundle(bundle)
            if bundle.is_retired:
                self.forget_retired(bundle)
        pool.outer.inner_groups -= 1
        self.groups.erase(group)
        self.cluster.changed_groups.erase(group)
        del self.terms[group]

    def pin(self, int64_t group):
        cdef Pool* pool = self.pool(group)
        cdef Account* bundle
        for bundle in pool.members:
            pin_bundle(bundle)

    def bundle_node(self, int64_t group, int64_t bundle):
        cdef Account* host = self.member(group, bundle).host
        return -1 if host == NULL else host.member

    # Groups that change.

    def resize(self, int64_t group, shapes, nodes=None):
        cdef _GroupTerms terms = _GroupTerms(self.vocabulary, shapes, nodes)
        cdef Pool* pool = self.group(group)
        cdef _GroupTerms before = self.terms[group]
        changed = [
            index
            for index, (old, new) in enumerate(zip(before.shapes, terms.shapes))
            if (<Shape>old).key != (<Shape>new).key
        ]
        if len(terms.shapes) < len(before.shapes) or any([terms.shapes[index].amounts for index in changed]):
            raise LedgerError(f"Group {group} can only gain bundles at its end, or have some emptied.")
        inner = set()
        for index in changed:
            self.retire(pool.members[index], inner)
        while pool.members.size() < terms.kinds.size():
            changed.append(pool.members.size())
            pool.members.push_back(new_account(pool, pool.next_slot, pool.members.size()))
        self.adopt_terms(pool, terms)
        for index in changed:
            lose_bundle(pool.members[index])
        return sorted(inner - {group})

    def displace(self, int64_t group, int64_t bundle):
        self.group(group)
        groups = set()
        self.retire(self.member(group, bundle), groups)
        return sorted(groups)

    def mend(self, int64_t group, int64_t bundle):
        cdef Account* account = self.member(group, bundle)
        return not is_short(account) or replace_devices(account)

    @property
    def is_mending(self):
        return not (self.retired.empty() and self.damaged.empty())

    def short_bundles(self):
        cdef ordered_set[int64_pair] damaged
        cdef int64_pair key
        cdef Account* bundle
        damaged.swap(self.damaged)
        short = []
        for key in damaged:
            if self.groups.count(key.first) and self.groups[key.first].accounts.count(key.second):
                bundle = &self.groups[key.first].accounts[key.second]
                if is_short(bundle):
                    self.damaged.insert(key)
                    short.append((key.first, bundle.member))
        return short

    def return_retired(self):
        cdef vector[AccountPointer] bundles = self.retired
        cdef Account* bundle
        returned = []
        for bundle in bundles:
            if not (bundle.grants or bundle.bundles):
                returned.append((bundle.pool.outer.number, bundle.host.member))
                return_bundle(bundle)
                self.forget_retired(bundle)
        return returned

    def is_retired(self, int64_t grant):
        return self.record(grant).account.is_retired

    # Carrying on in a new ledger.

    def layout(self, int64_t group):
        cdef Pool* pool = self.group(group)
        cdef size_t index
        return tuple([report_place(pool.members[index]) for index in range(pool.members.size())])

    def take_changed_groups(self):
        cdef int64_t group
        changed = [group for group in self.cluster.changed_groups]
        self.cluster.changed_groups.clear()
        return changed

    def restore_group(self, shapes, strategy, int64_t within, nodes, layout):
        cdef _GroupTerms terms = _GroupTerms(self.vocabulary, shapes, nodes)
        cdef GroupStrategy rule = strategy_named(strategy)
        places = [(node, tuple(place)) for node, place in layout]
        slots = [place[0] for _, place in places]
        if not len(terms.shapes) == len(slots) == len(set(slots)):
            raise ValueError("A layout has one place, with a slot of its own, for each bundle.")
        cdef Pool* group = self.open_group(terms, rule, self.pool(within), slots)
        cdef Account* bundle
        for index, (node, place) in enumerate(places):
            bundle = group.members[index]
            lose_bundle(bundle)
            if not restore_bundle(bundle, node, place):
                self.unreserve(group.number)
                return 0
            if is_short(bundle):
                self.damaged.insert(int64_pair(group.number, bundle.slot))
        return group.number

    def grant_place(self, int64_t grant):
        cdef GrantRecord* record = self.record(grant)
        amounts = report_charge(&record.charge, self.vocabulary.names)
        amounts.pop("GPU", None)
        slot = -1 if is_cluster(record.account.pool) else record.account.slot
        return slot, tuple(amounts.items()), tuple(report_shares(record))

    def restore_grant(self, int64_t group, int64_t node, place):
        slot, amounts, shares = place
        cdef Shape shape = self.shape(dict(amounts))
        cdef Account* account = find_place(self.pool(group), node, slot)
        cdef GrantRecord* grant = vacant_grant(&self.grants)
        if not draft_exact_charge(account, &shape.demand, shares, &grant.charge):
            return 0
        return enter_grant(&self.grants, grant, account)

    # Balances.

    def total(self, int64_t group, int64_t member):
        return report_balance(&self.member(group, member).balance, self.vocabulary.names, False)

    def free(self, int64_t group, int64_t member):
        return report_balance(&self.member(group, member).balance, self.vocabulary.names, True)

    def devices(self, int64_t group, int64_t member):
        return report_slices(self.member(group, member))

    def supply(self, int64_t group, name, bint later):
        cdef int resource = UNNAMED_RESOURCES.get(name) or self.vocabulary.number(name)
        return pool_supply(self.pool(group), resource, later)

    # Look-ups.

    cdef inline Pool* pool(self, int64_t group) except NULL:
        return &self.cluster if group == 0 else self.group(group)

    cdef Pool* group(self, int64_t group) except NULL:
        if not self.groups.count(group):
            raise LedgerError(f"Group {group} is not reserved: it never was, or it has been given back.")
        return &self.groups[group]

    cdef Account* member(self, int64_t group, int64_t member) except NULL:
        cdef Pool* pool = self.pool(group)
        if is_cluster(pool):
            if not pool.accounts.count(member):
                raise LedgerError(f"Node {member} is not in the ledger: it never was, or it was removed.")
            return &pool.accounts[member]
        if not 0 <= member < <int64_t>pool.members.size():
            raise LedgerError(f"Group {group} has no bundle {member}. Its last is {pool.members.size() - 1}.")
        return pool.members[member]

    cdef inline Account* named_member(self, int64_t group, int64_t bundle) except? NULL:
        return self.member(group, bundle) if bundle != -1 else NULL

    cdef inline GrantRecord* record(self, int64_t grant) except NULL:
        cdef GrantRecord* record = grant_slot(&self.grants, grant)
        if grant == 0 or record.number != grant:
            raise LedgerError(f"Grant {grant} is not held: it never was, or it has been released.")
        return record

    cdef vector[GrantPointer] records(self, grants):
        """A negative number stands for the charges of that group's bundles."""
        cdef vector[int64_t] numbers = list(dict.fromkeys(grants))  # Python code runs here, before pointers.
        cdef vector[GrantPointer] records
        cdef Account* bundle
        cdef Pool* group
        cdef int64_t number
        cdef size_t bundles = 0
        for number in numbers:
            bundles += self.group(-number).members.size() if number < 0 else 0
        self.stand_ins.clear()
        self.stand_ins.reserve(bundles)  # Records point into it, so it must not move.
        for number in numbers:
            if number >= 0:
                records.push_back(self.record(number))
                continue
            group = self.group(-number)
            for bundle in group.members:
                if bundle.parent != NULL:
                    self.stand_ins.push_back(GrantRecord(number, bundle.parent, bundle.carved, False))
                    records.push_back(&self.stand_ins.back())
        return records

    cdef vector[AccountPointer] bundles_of(self, Pool* group):
        """Retired ones too."""
        cdef vector[AccountPointer] bundles = group.members
        cdef Account* bundle
        for bundle in self.retired:
            if bundle.pool == group:
                bundles.push_back(bundle)
        return bundles

    cdef vector[AccountPointer] bundles_on(self, Account* host):
        """At every depth, outer ones first."""
        cdef vector[AccountPointer] bundles, of_group
        cdef Account* bundle
        for group in self.terms if host.bundles else ():
            of_group = self.bundles_of(self.group(group))
            for bundle in of_group:
                if bundle.host == host:
                    bundles.push_back(bundle)
        return bundles

    # Steps that the methods above share.

    cdef bint foresee(
        self, Shape shape, int64_t group, int64_t bundle, NodeSet nodes, ending, Outlook* outlook
    ) except -1:
        cdef vector[GrantPointer] records = self.records(ending)
        cdef FitQuery query = fit_query(self.vocabulary.demand_of(shape), nodes)
        cdef Account* named = self.named_member(group, bundle)
        outlook.account = self.placer.place(self.pool(group), named, &query, -1)
        if outlook.account == NULL:
            return find_outlook(self.pool(group), named, &query, &records, outlook)
        outlook.balance = outlook.account.balance
        return True

    cdef int offer_best(self, _Reservation reservation, Pool* outer) except -1:
        """A group of one bundle goes where a grant of that shape would."""
        cdef Shape shape = reservation.terms.shapes[0]
        cdef FitQuery query = fit_query(&shape.demand, reservation.terms.nodes[0])
        cdef Account* account = self.placer.place(outer, NULL, &query, -1)
        return 0 if account == NULL else reservation.offer(account)

    cdef bint offer_one_node(self, _Reservation reservation, GroupStrategy strategy, Pool* outer) except -1:
        """In a large cluster, ask the ranking for a node that surely holds all of a small packed group."""
        cdef _GroupTerms terms = reservation.terms
        cdef Shape shape
        if not is_cluster(outer) or outer.members.size() <= SHORTLIST_LENGTH:
            return False
        if terms.kinds.size() > SMALL_GROUP or strategy not in (STRATEGY_PACK, STRATEGY_STRICT_PACK):
            return False
        amounts = {}
        for shape, allowed in zip(terms.shapes, terms.nodes):
            if allowed is not terms.nodes[0] or shape.demand.gpu % WHOLE_UNITS:  # Fractions do not add up.
                return False
            for name, units in shape.key[0]:
                amounts[name] = amounts.get(name, 0) + units
        if max(amounts.values(), default=0) > MAX_AMOUNT * WHOLE:
            return False
        shape = self.vocabulary.shape(amounts, False)
        cdef FitQuery query = fit_query(&shape.demand, terms.nodes[0])
        cdef Account* node = (
            self.placer.fullest_node(outer, &query)
            if shape.demand.gpu
            else self.placer.first(outer, &query, BY_LOAD)
        )
        if node != NULL:
            reservation.offer(node)
        return node != NULL

    cdef Pool* open_group(
        self, _GroupTerms terms, GroupStrategy strategy, Pool* outer, vector[int64_t] slots
    ) except NULL:
        self.groups_added += 1
        cdef Pool* group = &self.groups[self.groups_added]
        cdef size_t index
        group.number, group.strategy, group.outer = self.groups_added, strategy, outer
        outer.inner_groups += 1
        for index in range(slots.size()):
            group.members.push_back(new_account(group, slots[index], index))
        self.adopt_terms(group, terms)
        return group

    cdef int adopt_terms(self, Pool* group, _GroupTerms terms) except -1:
        cdef size_t index
        self.terms[group.number] = terms
        for index in range(terms.kinds.size()):
            group.members[index].kind = terms.kinds[index]
            group.members[index].reserved = &(<Shape>terms.shapes[index]).demand
        forget_misfits(group)  # Some were about kinds.
        return 0

    cdef int retire(self, Account* bundle, set groups) except -1:
        """With the bundles that were carved from it. Add to `groups` each one that loses any."""
        cdef vector[AccountPointer] neighbours
        cdef Account* inner
        if bundle.host == NULL:
            return 0
        if bundle.bundles:
            neighbours = self.bundles_on(bundle.host)
        for inner in neighbours:
            if inner.parent == bundle and not inner.is_retired:
                self.retire(inner, groups)
        groups.add(bundle.pool.number)
        self.retired.push_back(bundle)
        return retire_bundle(bundle)

    cdef void forget_retired(self, Account* bundle) noexcept:
        cdef int64_t slot = bundle.slot
        self.retired.erase(find_item(self.retired.begin(), self.retired.end(), bundle))
        bundle.pool.accounts.erase(slot)
