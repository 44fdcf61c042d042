"""The calling side's logic. It has no socket, thread or clock: `Ports` is its only way out."""
