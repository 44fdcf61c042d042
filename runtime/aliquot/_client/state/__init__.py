"""The calling side's logic: lanes, leases, ordering, retries, references and streams."""
