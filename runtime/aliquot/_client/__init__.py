"""What a calling process does: submit calls, hold leases, keep references."""
