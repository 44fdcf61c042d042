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
    cdef int64_t nodes_added, groups_added

    def __cinit__(self, policy="least_stranding"):
        self.terms, self.vocabulary, self.placer = {}, _Vocabulary(), _Placer(policy)
        grow_grant_table(&self.grants)

    def shape(self, amounts, bint default_cpu=False):
        return self.vocabulary.shape(amounts, default_cpu)

    # Nodes.

    def add_node(self, amounts):
        cdef Shape shape = self.vocabulary.shape(amounts, False)
        open_node(&self.cluster, self.nodes_added, &shape.demand)
        self.nodes_added += 1
        return self.nodes_added - 1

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
            groups.add(bundle.pool.number)
            lose_bundle(bundle)
        close_node(host)
        return sorted(groups)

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
            account.is_pinned = True
        self.placer.learn(account.pool, query.demand)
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
        cdef Pool* group = self.open_group(terms, rule, outer)
        reservation.commit(group)
        return group.number

    def could_reserve(self, shapes, strategy, int64_t within=0, nodes=None, ending=()):
        cdef _Reservation reservation = _Reservation(_GroupTerms(self.vocabulary, shapes, nodes))
        cdef GroupStrategy rule = strategy_named(strategy)
        cdef vector[GrantPointer] records = self.records(() if ending is None else ending)
        reservation.offer_all(self.pool(within))
        reservation.imagine(&records if ending is not None else NULL)
        return reservation.search(rule, NULL)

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

    def repair(self, int64_t group, nodes=None):
        self.group(group)
        cdef _GroupTerms terms = self.terms[group]
        if nodes is not None:
            terms = _GroupTerms(self.vocabulary, terms.shapes, nodes)
        cdef Pool* pool = self.group(group)
        cdef _Reservation reservation = _Reservation(terms)
        if not has_lost_bundles(pool):
            return True
        reservation.offer_all(pool.outer)
        if not reservation.search(pool.strategy, pool):
            return False
        reservation.commit(pool)
        self.adopt_terms(pool, terms)
        return True

    def unreserve(self, int64_t group):
        cdef Pool* pool = self.group(group)
        cdef Account* bundle
        cdef int64_t grants = 0
        for bundle in pool.members:
            grants += bundle.grants
        if grants or pool.inner_groups:
            raise LedgerError(
                f"Group {group} still has {grants} grants and {pool.inner_groups} inner groups. "
                f"Give them back first."
            )
        for bundle in pool.members:
            return_bundle(bundle)
        pool.outer.inner_groups -= 1
        self.groups.erase(group)
        del self.terms[group]

    def pin(self, int64_t group):
        cdef Pool* pool = self.pool(group)
        cdef Account* bundle
        for bundle in pool.members:
            bundle.is_pinned = True

    def bundle_node(self, int64_t group, int64_t bundle):
        cdef Account* host = self.member(group, bundle).host
        return -1 if host == NULL else host.member

    # Balances.

    def total(self, int64_t group, int64_t member):
        return report_balance(&self.member(group, member).balance, self.vocabulary.names, False)

    def free(self, int64_t group, int64_t member):
        return report_balance(&self.member(group, member).balance, self.vocabulary.names, True)

    def devices(self, int64_t group, int64_t member):
        return report_slices(&self.member(group, member).balance)

    def supply(self, int64_t group, name, bint later):
        if name == "CPU" or name == "GPU":
            return pool_supply(self.pool(group), CPU_RESOURCE if name == "CPU" else GPU_RESOURCE, later)
        cdef int resource = self.vocabulary.number(name)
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
        cdef vector[int64_t] numbers = list(dict.fromkeys(grants))  # Python code runs here, before pointers.
        cdef vector[GrantPointer] records
        cdef int64_t number
        for number in numbers:
            records.push_back(self.record(number))
        return records

    cdef vector[AccountPointer] bundles_on(self, Account* host):
        """At every depth."""
        cdef vector[AccountPointer] bundles
        cdef Pool* pool
        cdef Account* bundle
        for group in self.terms if host.bundles else ():
            pool = self.group(group)
            for bundle in pool.members:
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
        cdef Account* node = self.placer.first(outer, &query, BY_ROOM if shape.demand.gpu else BY_LOAD)
        if node != NULL:
            reservation.offer(node)
        return node != NULL

    cdef Pool* open_group(self, _GroupTerms terms, GroupStrategy strategy, Pool* outer) except NULL:
        self.groups_added += 1
        cdef Pool* group = &self.groups[self.groups_added]
        cdef size_t index
        group.number, group.strategy, group.outer = self.groups_added, strategy, outer
        outer.inner_groups += 1
        for index in range(terms.kinds.size()):
            add_account(group, index)
            self.placer.learn(outer, &(<Shape>terms.shapes[index]).demand)
        self.adopt_terms(group, terms)
        return group

    cdef int adopt_terms(self, Pool* group, _GroupTerms terms) except -1:
        cdef size_t index
        self.terms[group.number] = terms
        for index in range(terms.kinds.size()):
            group.members[index].kind = terms.kinds[index]
        forget_misfits(group)  # Some were about kinds.
        return 0
