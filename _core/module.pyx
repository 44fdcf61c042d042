"""The accounting and the per-call paths, compiled as one extension."""

# The accounting.

# The per-call paths.
