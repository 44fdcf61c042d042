"""The times of a drain, on which the controller, an agent and the command agree."""

LAST_COPIES_SECONDS = 8.0  # How long after the deadline objects may still be copied away.
