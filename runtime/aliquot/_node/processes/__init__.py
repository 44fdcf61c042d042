"""The agent's side of worker processes: starting them, reading their output, and seeing them end."""
