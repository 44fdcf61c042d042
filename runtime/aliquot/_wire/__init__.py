"""Message types and connections."""
