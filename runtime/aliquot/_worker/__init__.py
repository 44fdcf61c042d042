"""Running user code."""
