"""The accounting and the per-call paths, compiled as one extension."""

# The accounting.
include "quantity.pyx"
include "devices.pyx"
include "shapes.pyx"
include "balances.pyx"
include "accounts.pyx"
include "ranking.pyx"
include "nodes.pyx"
include "stranding.pyx"
include "placement.pyx"
include "grants.pyx"
include "packing.pyx"
include "filling.pyx"
include "strategies.pyx"
include "bundles.pyx"
include "reports.pyx"
include "ledger.pyx"

# The per-call paths.
include "frames.pyx"
include "guard.pyx"
include "hub.pyx"
include "references.pyx"
include "calls.pyx"
include "board.pyx"
include "serving.pyx"

# Shared memory.
include "region.pyx"

# The autoscaler's search.
include "rooms.pyx"
include "pricing.pyx"
