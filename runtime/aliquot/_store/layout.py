"""What the store's parts agree on. `_core/store/layout.pyx` says how a value lies in a run of bytes."""

ALIGNMENT = 64  # Of a buffer that is read in place.
ON_DISK = 1 << 62  # Added to a position in the spill file, to tell it from an offset in the arena.

Chunk = bytes | bytearray | memoryview
