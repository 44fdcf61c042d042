"""The accounting and the per-call paths, compiled as one extension."""

# The accounting.
include "accounts/quantity.pyx"
include "accounts/shapes.pyx"
include "accounts/cards.pyx"
include "accounts/devices.pyx"
include "accounts/topology.pyx"
include "accounts/balances.pyx"
include "accounts/accounts.pyx"
include "accounts/ranking.pyx"
include "accounts/supply.pyx"
include "accounts/nodes.pyx"
include "placement/stranding.pyx"
include "placement/placement.pyx"
include "ledger/grants.pyx"
include "placement/packing.pyx"
include "placement/filling.pyx"
include "placement/strategies.pyx"
include "placement/dealing.pyx"
include "ledger/bundles.pyx"
include "ledger/changes.pyx"
include "ledger/reports.pyx"
include "ledger/restoring.pyx"
include "ledger/ledger.pyx"

# Shared memory, and the system calls that `os` may lack.
include "io/region.pyx"
include "io/syscalls.pyx"

# The per-call paths.
include "io/frames.pyx"
include "io/lock.pyx"
include "io/poller.pyx"
include "calls/references.pyx"
include "calls/calls.pyx"
include "calls/board.pyx"
include "calls/serving.pyx"

# Values into the object store, and out of it.
include "store/windows.pyx"
include "store/slots.pyx"
include "store/layout.pyx"
include "store/pickling.pyx"
include "store/plain.pyx"
include "store/direct.pyx"

# The autoscaler's search.
include "planner/node_model.pyx"
include "planner/pricing.pyx"
