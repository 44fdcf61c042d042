"""Graphs of calls, which `.bind()` builds and `execute` runs."""
