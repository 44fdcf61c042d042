"""Serialisation and shared memory."""
