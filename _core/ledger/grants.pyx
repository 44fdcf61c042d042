# The grants that are out, and what would fit once some of them end.

cdef struct GrantRecord:
    int64_t number  # 0 in an unused slot.
    Account* account
    Charge charge
    bint is_expected  # To end by itself, as a running task's does.

cdef struct GrantTable:
    # A grant's slot is the low bits of its number; numbers whose slot is taken are skipped. So numbers
    # only rise, a look-up is one comparison, and a slot's buffers serve grant after grant.
    vector[GrantRecord] slots
    size_t count
    int64_t last_number

ctypedef GrantRecord* GrantPointer
ctypedef Account* AccountPointer
ctypedef Balance* BalancePointer

cdef struct Outlook:  # An account as it will be once some grants have ended.
    Account* account
    Balance balance
    vector[GrantPointer] ended


cdef inline GrantRecord* grant_slot(GrantTable* table, int64_t number) noexcept:
    return &table.slots[<size_t>number & (table.slots.size() - 1)]


cdef int grow_grant_table(GrantTable* table) except -1:
    cdef vector[GrantRecord] slots
    cdef size_t i
    slots.resize(max(<size_t>16, 2 * table.slots.size()))
    for i in range(table.slots.size()):
        if table.slots[i].number:
            slots[<size_t>table.slots[i].number & (slots.size() - 1)] = table.slots[i]
    table.slots.swap(slots)
    return 0


cdef inline GrantRecord* vacant_grant(GrantTable* table) except NULL:
    """A slot to draft a charge in. It stays vacant until `enter_grant`."""
    if 2 * table.count >= table.slots.size():
        grow_grant_table(table)
    table.last_number += 1
    while grant_slot(table, table.last_number).number:
        table.last_number += 1
    return grant_slot(table, table.last_number)


cdef inline int64_t enter_grant(GrantTable* table, GrantRecord* grant, Account* account) except -1:
    note_change(account)
    debit_balance(&account.balance, &grant.charge)
    grant.number, grant.account = table.last_number, account
    account.grants += 1
    table.count += 1
    return grant.number


cdef inline int set_expected(GrantRecord* grant, bint is_expected) except -1:
    if grant.is_expected != is_expected:
        grant.is_expected = is_expected
        expect_charge(grant.account, &grant.charge, 1 if is_expected else -1)
    return 0


cdef inline int strike_grant(GrantTable* table, GrantRecord* grant) except -1:
    set_expected(grant, False)
    note_gain(grant.account)
    credit_balance(&grant.account.balance, &grant.charge)
    grant.account.grants -= 1
    grant.number = 0
    table.count -= 1
    return 0


cdef int set_cpu_lent(GrantRecord* grant, bint is_lent) except -1:
    if grant.charge.cpu_is_lent != is_lent:
        note_gain(grant.account)
        grant.charge.cpu_is_lent = is_lent
        grant.account.balance.cpu_free += grant.charge.cpu if is_lent else -grant.charge.cpu
        if grant.is_expected:
            grant.account.expected.cpu_free -= grant.charge.cpu if is_lent else -grant.charge.cpu
    return 0


cdef bint find_outlook(
    Pool* pool, const Account* named, const FitQuery* query, vector[GrantPointer]* ending, Outlook* found
) except -1:
    """Find the first account to have room as the grants end, in their order."""
    cdef unordered_map[AccountPointer, Outlook] outlooks
    cdef Outlook* outlook
    cdef GrantRecord* grant
    for grant in ending[0]:
        if grant.account.pool != pool or not (
            could_serve(grant.account, named) and query_admits(query, grant.account)
        ):
            continue
        outlook = &outlooks[grant.account]
        if outlook.account == NULL:
            outlook.account = grant.account
            outlook.balance = grant.account.balance
        credit_balance(&outlook.balance, &grant.charge)
        outlook.ended.push_back(grant)
        if balance_fits(&outlook.balance, query.demand):
            found[0] = outlook[0]
            spare_needless_grants(found, query.demand)
            return True
    return False


cdef int spare_needless_grants(Outlook* outlook, const Demand* demand) except -1:
    cdef Py_ssize_t i
    for i in reversed(range(<Py_ssize_t>outlook.ended.size())):
        debit_balance(&outlook.balance, &outlook.ended[i].charge)
        if balance_fits(&outlook.balance, demand):
            outlook.ended.erase(outlook.ended.begin() + i)
        else:
            credit_balance(&outlook.balance, &outlook.ended[i].charge)
    return 0
